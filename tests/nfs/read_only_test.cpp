#include <gmock/gmock.h>

#include "support/process.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

enum class Barrier { kReadOnlyMount, kAnotherUsersFolder };

/// Finished jobs under `jobs`, and a reader who can write only to `own`.
class ReadOnlyJob : public testing::TestWithParam<Barrier> {
 protected:
  void SetUp() override {
    fs::create_directory(own);
    fs::create_directory(jobs);
    for (const char* name : {"limber", "ledger_trainer"}) fs::copy(program(name), scratch / name);
    fs::permissions(scratch.path(), fs::perms(0755));
    fs::permissions(own, fs::perms::all);
    LIMBER_NEEDS(as_reader(own, {limber, "--help"}).status == 0, "root, or user namespaces");
    ASSERT_EQ(run_command({limber, "run", "-n", "2", "--dir", job, "--", trainer}).status, 0);
    fs::copy(source_path("tests/weights/format1"), jobs / "released", fs::copy_options::recursive);
    ASSERT_NE(as_reader(own, {"touch", job / "written"}).status, 0);
  }

  [[nodiscard]] Outcome as_reader(const fs::path& current, const Arguments& command,
                                  const Environment& environment = {}) const {
    Arguments wrapped{"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"};
    if (GetParam() == Barrier::kReadOnlyMount) {
      wrapped = {"unshare", "--map-root-user",
                 "--mount", "sh",
                 "-c",      R"(mount --bind -o ro "$0" "$0" && exec "$@")",
                 jobs};
    }
    wrapped.insert(wrapped.end(), {"env", "--chdir", current});
    wrapped.insert(wrapped.end(), command.begin(), command.end());
    return run_command(wrapped, environment);
  }

  [[nodiscard]] std::string output_of(const Arguments& command,
                                      const Environment& environment = {}) const {
    const Outcome outcome = as_reader(own, command, environment);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out + outcome.err;
  }

  Scratch scratch;
  fs::path limber = scratch / "limber";
  fs::path trainer = scratch / "ledger_trainer";
  fs::path own = scratch / "own";
  fs::path jobs = scratch / "jobs";
  fs::path job = jobs / "a";
};

TEST_P(ReadOnlyJob, ServesEveryReader) {
  EXPECT_THAT(output_of({limber, "inspect", job}), HasSubstr("step-0000000032"));
  EXPECT_THAT(output_of({limber, "status", job}), testing::ContainsRegex("state +finished"));
  EXPECT_THAT(output_of({limber, "export", jobs / "released", "--state", "net", "--output", "net"}),
              HasSubstr("wrote 6 tensors"));
  // The source has seen each of its 1003 samples twice.
  EXPECT_THAT(output_of({trainer, "epochs=0"}, {{"LIMBER_INIT_FROM", job}, {"LIMBER_DIR", "b"}}),
              HasSubstr(R"("applied": 2006)"));

  const fs::path page = fs::canonical(own) / "a-report.html";
  EXPECT_THAT(output_of({limber, "report", job}), HasSubstr("wrote " + page.string()));
  EXPECT_THAT(read_file(page), HasSubstr("</html>"));
  const Outcome nowhere = as_reader(job, {limber, "report", "."});
  EXPECT_EQ(nowhere.status, 1);
  EXPECT_THAT(nowhere.err, HasSubstr("name another place with --output"));
}

INSTANTIATE_TEST_SUITE_P(, ReadOnlyJob,
                         testing::Values(Barrier::kReadOnlyMount, Barrier::kAnotherUsersFolder),
                         [](const auto& run) { return run.index == 0 ? "Mount" : "OtherUser"; });

}  // namespace
}  // namespace limber::test
