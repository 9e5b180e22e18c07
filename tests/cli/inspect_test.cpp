#include <nlohmann/json.hpp>
#include <thread>

#include "launcher_fixture.hpp"
#include "limber/checkpoint/internal/store.hpp"
#include "limber/metrics/internal/profile_json.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber::test {
namespace {

using nlohmann::json;

class Inspect : public testing::Test {
 protected:
  Inspect() {
    record.epoch = 2;
    record.loaders["train\x1b[2J"] = {.dataset_size = 1003, .position = 64, .batch_size = 32};
    record.profile[{1, 2, 16}] = {2, 0.1 + 0.2, 4, 1.0 / 3, 1e-9, 0.5, 0.25, 0.125, 7};
  }

  std::filesystem::path save(std::int64_t step, int keep = 3) {
    record.step = step;
    record.samples = 32 * step;
    return CheckpointStore(job.path(), {.keep = keep}, {})
        .save({step,
               record.epoch,
               {{std::string(kJobRecordState), encode_job_record(record)}, {"model", "weights"}}});
  }

  Outcome inspect(const Arguments& options = {}) {
    Arguments command = {program("limber"), "inspect", job.path()};
    command.insert(command.end(), options.begin(), options.end());
    return run_command(command);
  }

  Scratch job;
  JobRecord record;
};

TEST_F(Inspect, ReportsEachCheckpointAndTheNewestGoodPosition) {
  write_file(save(10) / "manifest.json", "");
  save(20);
  std::filesystem::remove(save(30) / "states.bin");

  const Outcome outcome = inspect({"--json"});
  EXPECT_EQ(outcome.status, 0);
  const json root = json::parse(outcome.out);
  EXPECT_EQ(root.at("step"), 20);
  EXPECT_EQ(root.at("epoch"), 2);
  EXPECT_EQ(root.at("samples"), 640);
  EXPECT_EQ(root.at("profile"), profile_to_json(record.profile));
  EXPECT_EQ(root.at("loaders").at("train\x1b[2J").at("position"), 64);
  Arguments healths;
  for (const json& checkpoint : root.at("checkpoints")) healths.push_back(checkpoint.at("health"));
  EXPECT_EQ(healths, (Arguments{"damaged", "good", "damaged"}));

  EXPECT_THAT(inspect().out, AllOf(HasSubstr("states.bin: No such file"),
                                   HasSubstr("step 20, epoch 2, 640 samples"),
                                   HasSubstr("\"train\\x1b[2J\": sample 64 of 1003"),
                                   testing::ContainsRegex("1 +2 +16 +2 +150.000 +4 +83.333")));
  EXPECT_EQ(read_job_record(job.path()).step, 20);
}

TEST_F(Inspect, PrintsEveryFieldOfTheProfileAsCsvAtFullPrecision) {
  save(1);
  const auto lines = lines_of(inspect({"--csv"}).out);
  ASSERT_EQ(lines.size(), 2);
  EXPECT_THAT(lines[0], testing::StartsWith("num_nodes,num_replicas,local_bsz,"));
  std::istringstream names(lines[0]);
  std::istringstream values(lines[1]);
  json row;
  for (std::string name, value;
       std::getline(names, name, ',') && std::getline(values, value, ',');) {
    row[name] = json::parse(value);
  }
  EXPECT_EQ(row, profile_to_json(record.profile).at(0));
}

TEST_F(Inspect, FailsWhenNoCheckpointIsUsable) {
  EXPECT_EQ(inspect().status, 1);
  EXPECT_THAT(inspect().err, HasSubstr("has no checkpoint"));
  write_file(save(1) / "states.bin", "");
  const Outcome outcome = inspect({"--json"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("is damaged"));
  EXPECT_EQ(json::parse(outcome.out).at("step"), nullptr);
  EXPECT_EQ(json::parse(outcome.out).at("checkpoints").at(0).at("health"), "damaged");
  EXPECT_THROW(read_job_record(job.path()), Error);
}

TEST_F(Inspect, WorksWhileAJobSavesAndPrunes) {
  save(0);
  const std::jthread saver([&](const std::stop_token& stop) {
    for (std::int64_t step = 1; !stop.stop_requested(); ++step) save(step, 1);
  });
  for (int attempt = 0; attempt < 30; ++attempt) {
    const Outcome outcome = inspect();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, Not(HasSubstr("damaged")));
  }
}

}  // namespace
}  // namespace limber::test
