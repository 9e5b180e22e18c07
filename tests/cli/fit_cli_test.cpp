#include <gmock/gmock.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "limber/checkpoint/internal/store.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "support/process.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

Outcome limber(Arguments arguments) {
  arguments.insert(arguments.begin(), program("limber"));
  return run_command(arguments);
}

json json_of(Arguments arguments) {
  arguments.emplace_back("--json");
  const Outcome outcome = limber(arguments);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.err, "");
  return json::parse(outcome.out);
}

void expect_refused(const Arguments& arguments, const std::string& message) {
  const Outcome outcome = limber(arguments);
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr(message));
  EXPECT_EQ(outcome.out, "");
}

// Compute takes 10 ms and 1 ms a sample. A reduction adds 5 ms within a node and 50 ms across.
ProfileTable profile_of(std::initializer_list<std::pair<int, int>> allocations) {
  ProfileTable table;
  for (const auto& [nodes, replicas] : allocations) {
    for (const int batch : {8, 32, 128}) {
      const double sync = replicas == 1 ? 0 : nodes == 1 ? 0.005 : 0.05;
      table[{nodes, replicas, batch}] = {.optim_count = 100,
                                         .optim_step_time = 100 * (0.01 + 0.001 * batch + sync),
                                         .optim_sync_time = 100 * sync};
    }
  }
  return table;
}

class FitCli : public ::testing::Test {
 protected:
  std::string file(std::string_view name, std::string_view contents) {
    write_file(scratch_ / name, contents);
    return scratch_ / name;
  }

  std::string job(std::string_view name, const JobRecord& record) {
    fs::create_directory(scratch_ / name);
    CheckpointStore(scratch_ / name, {}, {})
        .save({.states = {{std::string(kJobRecordState), encode_job_record(record)}}});
    return scratch_ / name;
  }

  std::string fitted_model() {
    const std::string directory = job("job", {.profile = kProfile});
    EXPECT_EQ(limber({"fit", directory, "--output", model_}).status, 0);
    return model_;
  }

  const ProfileTable kProfile = profile_of({{1, 1}, {1, 2}, {1, 4}, {2, 8}, {4, 16}});
  const LoaderRecord kLoader{.initial_batch_size = 32,
                             .reference_batch_size = 16,
                             .max_batch_size = 2048,
                             .max_local_batch_size = 64,
                             .noise = {.grad_sqr_sum = 2, .sample_var_sum = 600, .weight = 2}};
  Scratch scratch_;
  std::string model_ = scratch_ / "model.json";
};

TEST_F(FitCli, PrintsTermsErrorsWorstRowsAndGaps) {
  const std::string table = file("t.csv",
                                 "num_nodes,num_replicas,local_bsz,step_time,host\n1,1,10,0.02\n"
                                 "1,1,20,0.03\n1,1,30,0.4\n1,1,40,0.05\n1,1,80,0.09\n1,1,90,0.1\n");
  const Outcome outcome = limber({"fit", table, "--model", "pollux"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out,
              AllOf(ContainsRegex("beta_c +0.00(1|09)[0-9]* s/sample"), HasSubstr("rows left out"),
                    ContainsRegex("error\n +1 +1 +30 +0.4 "), HasSubstr("no multi-node row"),
                    HasSubstr("To settle it, time optimizer steps on 2 nodes")));
  EXPECT_EQ(outcome.err, "limber: note: " + table + ": ignored the columns \"host\"\n");

  const json report = json_of({"fit", table, "--model", "pollux"});
  EXPECT_EQ(report["terms"].size(), 7);
  EXPECT_NEAR(report["pollux"]["alpha_c"], 0.01, 2e-4);
  EXPECT_NEAR(report["left_out"]["mean_error"], 0.9 / 6, 0.02);
  EXPECT_EQ(report["worst_rows"][0]["local_bsz"], 30);
  EXPECT_EQ(report["gaps"].size(), 3);
  EXPECT_EQ(report["notes"].size(), 1);
}

TEST_F(FitCli, JobsAndTheirInspectedTablesMerge) {
  const std::string small = job("small", {.profile = profile_of({{1, 1}, {1, 2}, {1, 4}})});
  const std::string large = job("large", {.profile = profile_of({{2, 8}, {4, 16}})});
  const json whole = json_of({"fit", job("whole", {.profile = kProfile})});
  EXPECT_EQ(whole["rows_used"], 15);
  EXPECT_EQ(json_of({"fit", small, large}), whole);
  EXPECT_EQ(json_of({"fit", file("large.csv", limber({"inspect", large, "--csv"}).out), small}),
            whole);
  const Outcome piped =
      run_command({"/bin/sh", "-c", R"("$0" inspect "$1" --csv | "$0" fit - "$2" --json)",
                   program("limber"), small, large});
  EXPECT_EQ(json::parse(piped.out), whole);
}

TEST_F(FitCli, DrawsTheTimingsTheFitAndItsIntervals) {
  const std::string directory = job("<b>job", {.profile = kProfile});
  const std::string page = scratch_ / "fit.html";
  ASSERT_EQ(limber({"fit", directory, "--report", page}).status, 0);
  const std::string html = read_file(page);
  const auto count = [&](const std::string& text) {
    int found = 0;
    for (auto at = html.find(text); at != std::string::npos; at = html.find(text, at + 1)) ++found;
    return found;
  };
  // Five allocations by batch, one node by replicas, and three sizes of node by their number.
  EXPECT_EQ(count("<figure>"), 9);
  for (const char* part : {"90% interval", "predicted", "measured"}) {
    EXPECT_EQ(count(std::string("<title>") + part + "</title>"), 9) << part;
  }
  EXPECT_EQ(count("h.01M"), 5 * 2 + 2 + 2);  // between the dots of one chart
  EXPECT_THAT(html, AllOf(HasSubstr("16 replicas on 4 nodes"), HasSubstr("&#60;b&#62;job"),
                          HasSubstr("To settle it, time 8 nodes")));

  const std::string table = file("t.csv", "placement,local_bsz,step_time\n1,1,1\n");
  ASSERT_EQ(limber({"fit", table, "--report", page}).status, 0);
  EXPECT_THAT(read_file(page), ::testing::Not(ContainsRegex("nan|inf|Nothing to draw")));
  expect_refused({"fit", table, "--report", table}, "--report is");
  expect_refused({"fit", table, "--report", page, "-o", page}, "must differ from --output");
}

TEST_F(FitCli, PredictsInTheInputsOrder) {
  const std::string configs = file("c.csv", "placement,local_bsz\n44,64\n1,20\n44,64\n");
  const Outcome outcome = limber({"predict", fitted_model(), configs});
  std::istringstream lines(outcome.out);
  std::string line;
  std::getline(lines, line);
  EXPECT_EQ(line, "num_nodes,num_replicas,local_bsz,step_time,low,high");
  for (const auto& [replicas, seconds] : {std::pair{8, 0.124}, {1, 0.03}, {8, 0.124}}) {
    ASSERT_TRUE(std::getline(lines, line));
    const json row = json::parse("[" + line + "]");
    EXPECT_EQ(row[1], replicas);
    EXPECT_NEAR(row[3], seconds, seconds / 100);
    EXPECT_TRUE(row[4] < seconds && row[5] > seconds) << line;
  }
  EXPECT_FALSE(std::getline(lines, line));
}

TEST_F(FitCli, PlansAJobWithItsOwnLimitsAndNoise) {
  const std::string directory =
      job("noisy", {.loaders = {{"train", kLoader}}, .profile = kProfile});
  const json plan = json_of({"plan", directory});
  EXPECT_EQ(plan["objective"], "goodput");
  EXPECT_EQ(plan["noise_scale"], 300);
  // One replica's goodput peaks at the root of 300 samples times 10 ms over 1 ms.
  EXPECT_NEAR(plan["allocations"][0]["local_bsz"], 55, 1);
  EXPECT_EQ(plan["allocations"][0]["speedup"], 1);
  const json& last = plan["allocations"].back();
  EXPECT_EQ(last["num_nodes"], 8);
  EXPECT_EQ(last["num_replicas"], 32);
  EXPECT_EQ(last["extrapolated"], true);
  const json& measured = plan["allocations"][1];
  EXPECT_EQ(measured["extrapolated"], false);
  EXPECT_TRUE(last["goodput_low"] < last["goodput"] && last["goodput"] < last["goodput_high"]);
  const auto width = [](const json& row) {
    return row["goodput_high"].get<double>() / row["goodput_low"].get<double>();
  };
  EXPECT_GT(width(last), 1.1 * width(measured));
  EXPECT_EQ(plan["last_paying_replicas"], 4);
  EXPECT_THAT(limber({"plan", directory}).out, HasSubstr("More replicas stop paying after 4"));

  EXPECT_EQ(plan, json_of({"plan", fitted_model(), "--batch-size", "32", "--max-batch-size", "2048",
                           "--max-local-batch-size", "64", "--reference-batch-size", "16",
                           "--noise-scale", "300"}));
  EXPECT_EQ(json_of({"plan", directory, "--reference-batch-size", "64"})["noise_scale"], 300);
}

TEST_F(FitCli, PlansAndFitsGoByWhatTheControllerKnows) {
  JobRecord record{.loaders = {{"train", kLoader}}, .profile = kProfile};
  const std::string steady = job("steady", record);
  record.costs.steadied_rows = kProfile;
  for (auto& [key, row] : record.profile) row.optim_step_time *= key.local_bsz > 8 ? 3 : 1;
  const std::string drifted = job("drifted", record);
  EXPECT_EQ(json_of({"plan", drifted}), json_of({"plan", steady}));
  EXPECT_EQ(json_of({"fit", drifted}), json_of({"fit", steady}));

  record.loaders["train"].dataset_size = 500;
  record.loaders["train"].memory_cap = 24;
  const json plan = json_of({"plan", job("limited", record)});
  EXPECT_EQ(plan["max_batch_size"], 500);
  EXPECT_EQ(plan["max_local_batch_size"], 24);
}

TEST_F(FitCli, APlanAccumulatesOnlyOverTheCap) {
  const std::string table = file("t.csv",
                                 "placement,local_bsz,step_time,sync_time\n"
                                 "4,4,0.081,0.04\n4,16,0.321,0.16\n4,64,1.281,0.64\n");
  ASSERT_EQ(limber({"fit", table, "-o", model_}).status, 0);
  Arguments plan{"plan", model_, "--batch-size", "256", "--replicas", "4"};
  EXPECT_EQ(json_of(plan)["allocations"][0]["accum_steps"], 0);
  plan.insert(plan.end(), {"--max-local-batch-size", "40"});
  EXPECT_EQ(json_of(plan)["allocations"][0]["accum_steps"], 1);
}

TEST_F(FitCli, TakesTheLinksSpeedAndKnowsAJobsGradient) {
  JobRecord record{.loaders = {{"a", kLoader}}, .profile = profile_of({{1, 1}, {1, 2}})};
  const std::string old = job("old", record);
  record.gradient_bytes = 100'000'000;
  const std::string known = job("known", record);
  EXPECT_THAT(limber({"fit", old}).out, HasSubstr("(--link-gbps) and the gradient's size"));
  EXPECT_THAT(limber({"plan", known}).out, HasSubstr("the link's speed (--link-gbps).\n"));
  EXPECT_EQ(json_of({"fit", known, "--link-gbps", "1"}),
            json_of({"fit", old, "--link-gbps", "1", "--gradient-mb", "100"}));
  const auto speedup = [&](const char* gbps) -> double {
    return json_of({"plan", known, "--replicas", "4", "--replicas-per-node", "2", "--link-gbps",
                    gbps})["allocations"][0]["speedup"];
  };
  EXPECT_LT(speedup("1"), 0.5);
  EXPECT_GT(speedup("400"), 2);
  expect_refused({"fit", old, "--link-gbps", "1"}, "--link-gbps needs --gradient-mb");
  expect_refused({"fit", known, "--link-gbps", "nan"}, "--link-gbps is nan");
  expect_refused({"fit", known, "--gradient-mb", "0"}, "--gradient-mb is 0");
  expect_refused({"plan", fitted_model(), "--link-gbps", "1"}, "give them to limber fit");
}

TEST_F(FitCli, PicksOneGroupOfATableOrOfSeveral) {
  const std::string header = "GPU type,GPUs,local_bsz,step_time\n";
  const std::string fast = file("fast.csv", header + "A100,1,8,0.1\nA100,16,16,0.2\n");
  const std::string slow = file("slow.csv", header + "T4,1,8,0.4\n");
  const std::string both = file("both.csv", read_file(fast) + read_file(slow));
  expect_refused({"fit", both}, R"(both.csv: the column "GPU type" tells groups apart)");
  expect_refused({"fit", fast, slow}, R"(--where "GPU type=A100")");
  EXPECT_EQ(limber({"fit", "--where", "gpu_type=a100", both}).out, limber({"fit", fast}).out);
  EXPECT_EQ(limber({"fit", both, "--ignore-column", "GPU type"}).status, 0);

  const std::string other = file("other.csv", "gpu,GPUs,local_bsz,step_time\nold,1,8,0.4\n");
  expect_refused({"fit", fast, other}, R"(--where "GPU type=A100")");
  EXPECT_EQ(limber({"fit", slow, fast, other, "--where", "GPU type=A100"}).out,
            limber({"fit", fast}).out);
  expect_refused({"fit", fast, slow, "--where", "gpu=H100"}, R"("gpu" holds "A100", "T4")");

  ASSERT_EQ(limber({"fit", fast, "--replicas-per-node", "8", "-o", model_}).status, 0);
  EXPECT_EQ(json::parse(read_file(model_))["measured"]["max_nodes"], 2);
  EXPECT_THAT(limber({"predict", model_, fast, "--replicas-per-node", "8"}).out,
              HasSubstr("\n2,16,16,0.2"));
  expect_refused({"fit", fast, "--replicas-per-node", "0"}, "--replicas-per-node is 0");
}

TEST_F(FitCli, PlansForThroughputWithoutNoiseAndSaysSo) {
  const Outcome outcome = limber({"plan", fitted_model(), "--batch-size", "96", "--replicas", "3,1",
                                  "--replicas-per-node", "3", "--max-local-batch-size", "16"});
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("Planning for throughput"), ContainsRegex("\n +1 +1 +96 +16 +5 "),
                    ContainsRegex("\n +1 +3 +96 +16 +1 "), HasSubstr("still pay at 3")));
}

TEST_F(FitCli, APlanNamesWhatItsJobNeverMeasured) {
  const std::string alone =
      job("alone", {.loaders = {{"a", kLoader}}, .profile = profile_of({{1, 1}})});
  EXPECT_THAT(limber({"plan", alone}).out,
              AllOf(ContainsRegex("\n +1 +2 [^\n]*% to +[+][0-9]+% [*]\n"),
                    HasSubstr("To settle it, time optimizer steps with 2 replicas on 1 node")));
}

TEST_F(FitCli, PlansWholeNodesUpToTheMostAskedFor) {
  const json plan = json_of({"plan", fitted_model(), "--batch-size", "4096", "--max-replicas", "30",
                             "--replicas-per-node", "5", "--min-return", "1"});
  std::vector<int> counts;
  for (const json& row : plan["allocations"]) counts.push_back(row["num_replicas"]);
  EXPECT_THAT(counts, ::testing::ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 10, 15, 20, 30));
  EXPECT_EQ(plan["last_paying_replicas"], 1);
}

TEST_F(FitCli, BadUsageIsNamed) {
  const std::string model = fitted_model();
  const std::string bad = file("bad.csv", "placement,local_bsz,step_time\n1,8,1\n1,0,1\n");
  const std::string two =
      job("two", {.loaders = {{"a", kLoader}, {"b", kLoader}}, .profile = kProfile});
  expect_refused({"fit", bad}, "bad.csv: line 3: local_bsz is \"0\"");
  expect_refused({"fit", scratch_ / "absent.csv"}, "absent.csv: No such file");
  expect_refused({"fit", two, "--model", "best"}, "--model is \"best\"");
  expect_refused({"predict", model, bad}, "bad.csv: line 3");
  expect_refused({"predict", bad, bad}, "bad.csv: this is not a model");
  expect_refused({"predict", two, bad}, "two: this is a directory");
  expect_refused({"plan", model}, "--batch-size is required");
  expect_refused({"plan", model, "--batch-size", "8", "--max-batch-size", "4"},
                 "--max-batch-size is 4, but must be at least the batch size (8)");
  expect_refused({"plan", model, "--batch-size", "8", "--noise-scale", "nan"}, "--noise-scale is");
  expect_refused({"plan", model, "--batch-size", "8", "--replicas", "0"}, "--replicas is 0");
  expect_refused({"plan", two}, R"(one of the job's loaders: "a", "b")");
  EXPECT_EQ(limber({"plan", two, "--loader", "b"}).status, 0);
  expect_refused({"fit", job("new", {})}, "no step was timed");
}

TEST_F(FitCli, NeverOverwritesAnInputOrLosesAModelToABadFit) {
  const std::string text = "placement,local_bsz,step_time\n1,8,1\n";
  const std::string table = file("t.csv", text);
  expect_refused({"fit", table, "-o", scratch_ / "./t.csv"}, "must not be one of the inputs");
  EXPECT_EQ(read_file(table), text);
  expect_refused({"fit", table, "-o", scratch_.path()}, "must be a regular file");

  const std::string before = read_file(fitted_model());
  expect_refused({"fit", file("empty.csv", ""), "-o", model_}, "there is no text");
  EXPECT_EQ(read_file(model_), before);
}

class ReferenceData : public FitCli {
 protected:
  void SetUp() override {
    const char* const folder = std::getenv("LIMBER_REFERENCE_DATA");
    if (folder == nullptr) GTEST_SKIP() << "LIMBER_REFERENCE_DATA does not name the reference data";
    data_ = folder;
  }

  json fit_workload(const fs::path& folder, const char* model) {
    return json_of(
        {"fit", folder / "placements.csv", folder / "scalability.csv", "--model", model});
  }

  fs::path data_;
};

TEST_F(ReferenceData, EveryFormGivesTheFitOfTheCleanFileOrIsRefused) {
  const Outcome clean = limber({"fit", data_ / "profile-forms/clean.csv"});
  ASSERT_EQ(clean.status, 0) << clean.err;
  ASSERT_FALSE(fs::is_empty(data_ / "profile-forms/same"));
  for (const auto& entry : fs::directory_iterator(data_ / "profile-forms/same")) {
    EXPECT_EQ(limber({"fit", entry.path()}).out, clean.out) << entry;
  }
  for (const auto& [name, cause] :
       {std::pair{"header-only.csv", "no data rows under the header on line 1"},
        {"missing-column.csv", "line 1: the column local_bsz is missing"},
        {"more-nodes-than-replicas.csv", R"(line 6: num_nodes is "3", but must be at most)"},
        {"negative-time.csv", R"(line 6: step_time is "-0.07", but must not be negative)"},
        {"text-in-number.csv", R"(line 6: local_bsz is "12B", but must be a whole)"}}) {
    expect_refused({"fit", data_ / "profile-forms/refused" / name}, cause);
  }
}

TEST_F(ReferenceData, TheDefaultModelBeatsPolluxOnAllocationsLeftOut) {
  int workloads = 0;
  for (const auto& entry : fs::directory_iterator(data_ / "pollux-traces")) {
    if (!entry.is_directory()) continue;
    ++workloads;
    const json ours = fit_workload(entry.path(), "default")["left_out"];
    const double pollux_error = fit_workload(entry.path(), "pollux")["left_out"]["mean_error"];
    EXPECT_LT(ours["mean_error"], std::min(0.095, 0.85 * pollux_error)) << entry;
    EXPECT_NEAR(ours["coverage"], 0.9, 0.05) << entry;
  }
  EXPECT_GT(workloads, 0);
}

TEST_F(ReferenceData, PolluxFindsBertsCostWithinANode) {
  // Two replicas on a node wait 55 ms, and a reduction takes at least as long as its wait.
  EXPECT_GT(fit_workload(data_ / "pollux-traces/bert", "pollux")["pollux"]["alpha_r"], 0.05);
}

}  // namespace
}  // namespace limber::test
