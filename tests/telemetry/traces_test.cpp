#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <latch>
#include <nlohmann/json.hpp>

#include "limber/metrics/internal/nvtx.hpp"
#include "support/tools.hpp"
#include "telemetry/fixture.hpp"

extern "C" int __real_rename(const char* from, const char* to);

// Every file is published by a rename, so folders with these names behave as such disks do.
extern "C" int __wrap_rename(const char* from, const char* to) {
  while (std::strstr(to, "/blocked disk/") != nullptr) pause();
  if (std::strstr(to, "/full disk/") == nullptr) return __real_rename(from, to);
  errno = ENOSPC;
  return -1;
}

namespace limber::test {
namespace {

using nlohmann::json;
using testing::Contains;

std::vector<json> spans_in(const std::filesystem::path& file) {
  std::vector<json> spans = json::parse(read_file(file)).at("traceEvents");
  std::erase_if(spans, [](const json& event) { return event.at("ph") != "X"; });
  return spans;
}

class Traces : public JobTest {
 protected:
  [[nodiscard]] std::set<std::string> files() const { return files_in(directory() / "traces"); }

  // The steps in the files whose names have `part`.
  [[nodiscard]] std::multiset<int> traced(std::string_view part = "rank0") const {
    constexpr std::string_view kPrefix = "ProfilerStep#";
    std::multiset<int> steps;
    for (const std::string& file : files()) {
      if (file.find(part) == std::string::npos) continue;
      for (const json& span : spans_in(directory() / "traces" / file)) {
        const std::string name = span.at("name");
        if (name.starts_with(kPrefix)) steps.insert(std::stoi(name.substr(kPrefix.size())));
      }
    }
    return steps;
  }

  const Environment window{{"LIMBER_TRACE_START_STEP", "3"}, {"LIMBER_TRACE_END_STEP", "6"}};
};

TEST_F(Traces, AreOffByDefaultAndMergeSaysHowToTurnThemOn) {
  ASSERT_TRUE(launch(1, 0, walk(3)));
  const Outcome merged = run_command({program("limber"), "trace", "merge", directory()});
  EXPECT_EQ(merged.status, 1);
  EXPECT_THAT(merged.err, HasSubstr("there are no traces"));
  EXPECT_THAT(merged.err, HasSubstr("LIMBER_TRACE_EVERY"));
}

TEST_F(Traces, GoToOneFileForEachWindowAndChosenRankAndSayWhere) {
  ASSERT_TRUE(launch(3, 0, walk(9),
                     {{"LIMBER_TRACE_EVERY", "4"},
                      {"LIMBER_TRACE_RANKS", "0,2"},
                      {"LIMBER_TRACE_DIR", scratch / "elsewhere"}}));
  EXPECT_THAT(files_in(scratch / "elsewhere"),
              ElementsAre("step_4/rank0.pt.trace.json", "step_4/rank2.pt.trace.json",
                          "step_8/rank0.pt.trace.json", "step_8/rank2.pt.trace.json"));
  EXPECT_THAT(printed_after("wrote the trace of step 8 to "),
              Contains(scratch / "elsewhere/step_8/rank2.pt.trace.json"));
}

TEST_F(Traces, NestAStepsPartsAndShowScopesCheckpointsAndPrefetchesAlongside) {
  const std::string name = "a \"scope\"\\\n</script>";
  const auto during = [&](Job& job, std::int64_t step) {
    const auto scope = job.scope(name + "\xff");
    if (step == 1) job.checkpoint();
  };
  ASSERT_TRUE(launch(
      1, 0, walk(3, during, {.batch_size = 6, .max_local_batch_size = 3, .prefetch_threads = 1}),
      {{"LIMBER_TRACE_START_STEP", "1"}, {"LIMBER_TRACE_END_STEP", "1"}}));
  const std::vector<json> spans = spans_in(directory() / "traces/step_1/rank0.pt.trace.json");
  const json& step = spans.at(0);
  const auto end_of = [](const json& span) { return double(span["ts"]) + double(span["dur"]); };
  std::vector<std::string> parts;
  std::map<std::string, int> track_of;
  double reached = step.at("ts");
  for (const json& span : spans) {
    track_of[span.at("name")] = span.at("tid");
    if (&span == &step || span["tid"] != step["tid"]) continue;
    parts.push_back(span["name"]);
    EXPECT_EQ(span["ts"], std::exchange(reached, end_of(span)));
  }
  EXPECT_EQ(step.at("name"), "ProfilerStep#1");
  EXPECT_EQ(reached, end_of(step));
  EXPECT_THAT(parts, ElementsAre("data wait", "micro-batch", "data wait", "micro-batch", "reduce",
                                 "update"));
  EXPECT_EQ(track_of.at("checkpoint copy"), track_of.at(name + "\uFFFD"));
  EXPECT_NE(track_of.at("fetch"), track_of.at("checkpoint copy"));
}

TEST_F(Traces, ShowWorkThatBeganInTheStepBeforeAWindowAndOutlastsIt) {
  const Trainer trainer = [](Job& job) {
    std::latch begun(1);
    std::latch trained(1);
    std::jthread helper;
    walk(5, [&](Job& /*job*/, std::int64_t step) {
      if (step != 2) return;
      helper = std::jthread([&] {
        const auto scope = job.scope("slow");
        begun.count_down();
        trained.wait();
      });
      begun.wait();
    })(job);
    trained.count_down();
  };
  ASSERT_TRUE(launch(1, 0, trainer, {{"LIMBER_TRACE_EVERY", "3"}}));
  std::map<std::string, json> named;
  for (const json& span : spans_in(directory() / "traces/step_3/rank0.pt.trace.json")) {
    named[span.at("name")] = span;
  }
  EXPECT_EQ(named.at("slow").at("ts"), named.at("ProfilerStep#3").at("ts"));
  EXPECT_GE(named.at("slow").at("dur"), named.at("ProfilerStep#3").at("dur"));
}

TEST_F(Traces, ThatOutgrowTheirBufferGoOnInAnotherPart) {
  const auto flood = [&, name = std::string(256, 'x')](Job& job, std::int64_t step) {
    for (int i = 0; step == 4 && i < 50'000; ++i) const auto scope = job.scope(name);
    // On a slow machine, a job that went on would give up on so large a part.
    EXPECT_TRUE(step != 5 || eventually([&] { return exists(scratch / "written"); }));
  };
  Cluster cluster(1, directory(), [&](int) { return run(walk(7, flood)); }, window);
  cluster[0].await_output("wrote the trace of steps 3 to 4 ");
  write_file(scratch / "written", "");
  ASSERT_TRUE(cluster.all_exit_with(0));
  EXPECT_THAT(cluster.output(), HasSubstr("warning: the trace up to step 4 lacks "));
  EXPECT_THAT(traced("step_6"), ElementsAre(5, 6));
}

TEST_F(Traces, CoverTheSameStepsAtEveryResumeOffset) {
  const Environment both{{"LIMBER_TRACE_EVERY", "5"},
                         {"LIMBER_TRACE_ACTIVE", "2"},
                         {"LIMBER_TRACE_START_STEP", "7"},
                         {"LIMBER_TRACE_END_STEP", "9"}};
  for (int last = 0; last < 12; ++last) {
    start_another_job();
    if (last > 0) {
      ASSERT_TRUE(launch(1 + last % 2, 143, walk_and_stop(12, last), both));
      ASSERT_EQ(saved().step, last);
    }
    ASSERT_TRUE(launch(2 - last % 2, 0, walk(12), both));
    EXPECT_THAT(traced(), ElementsAre(4, 5, 7, 8, 9, 10)) << "resumed after " << last;
  }
}

TEST_F(Traces, OfAWindowThatStopsCutAreWrittenInParts) {
  ASSERT_TRUE(launch(2, 143, walk_and_stop(8, 3), window));
  ASSERT_TRUE(launch(2, 143, walk_and_stop(8, 5), window));
  ASSERT_TRUE(launch(2, 0, walk(8), window));
  EXPECT_THAT(traced("step_3/rank1"), ElementsAre(3));
  EXPECT_THAT(traced("step_5/rank1"), ElementsAre(4, 5));
  EXPECT_THAT(traced("step_6/rank1"), ElementsAre(6));
  EXPECT_EQ(files().size(), 6);
}

TEST_F(Traces, AfterACrashRepeatAPeriodicWindowUnderANewNameButNotAFinishedSingleOne) {
  Environment both = window;
  both["LIMBER_TRACE_EVERY"] = "8";
  const auto crash = [&](Job& /*job*/, std::int64_t step) {
    const auto last_file = directory() / "traces/step_8/rank0.pt.trace.json";
    if (step == 9 && eventually([&] { return exists(last_file); })) std::raise(SIGKILL);
  };
  ASSERT_TRUE(launch(1, -SIGKILL, walk(10, crash), both));
  ASSERT_TRUE(launch(1, 0, walk(10), both));
  EXPECT_THAT(output, HasSubstr("starting at step 0"));
  EXPECT_THAT(traced(), ElementsAre(3, 4, 5, 6, 8, 8));
  EXPECT_THAT(files(), Contains("step_8/rank0.2.pt.trace.json"));
}

TEST_F(Traces, ThatCannotHappenAreAWarning) {
  ASSERT_TRUE(launch(1, 0, walk(2), window));
  EXPECT_THAT(output, HasSubstr("the job finished at step 2, before trace.start_step, 3"));
  start_another_job();
  ASSERT_TRUE(launch(1, 143, walk_and_stop(8, 7), {{"LIMBER_TRACE_ACTIVE", "2"}}));
  EXPECT_THAT(output, HasSubstr("nothing is traced without trace.every"));
  ASSERT_TRUE(launch(1, 0, walk(8), window));
  EXPECT_THAT(output, HasSubstr("trace.end_step is 6, but the job is past it"));
}

TEST_F(Traces, AreDroppedWithAWarningWhileTrainingGoesOnPastABadDisk) {
  for (const auto& [folder, cause] : {std::pair{"full disk", "No space left on device"},
                                      {"blocked disk", "the disk did not take it"}}) {
    start_another_job();
    ASSERT_TRUE(
        launch(2, 0, walk(20), {{"LIMBER_TRACE_EVERY", "2"}, {"LIMBER_TRACE_DIR", folder}}));
    EXPECT_EQ(saved().step, 20);
    EXPECT_THAT(printed_after("warning: dropped the trace of step 2"), Contains(HasSubstr(cause)));
    EXPECT_THAT(files_in(directory() / folder), testing::Each(Not(testing::EndsWith(".json"))));
  }
}

TEST_F(Traces, MergeOntoOneTimelineWhereNoRankLeavesAReductionBeforeAllHaveEntered) {
  ASSERT_TRUE(launch(3, 0, walk(7), window));
  const Outcome merged = run_command({program("limber"), "trace", "merge", directory()});
  EXPECT_THAT(merged.out,
              HasSubstr("3 traces of 3 ranks into " + (directory() / "merged.json").string()));
  std::map<int, std::vector<json>> reductions;
  for (const json& span : spans_in(directory() / "merged.json")) {
    if (span.at("name") == "reduce") reductions[span.at("pid")].push_back(span);
  }
  for (int pair = 0; pair < 9; ++pair) {
    for (int step = 0; step < 4; ++step) {
      const json& one = reductions[pair / 3].at(step);
      const json& other = reductions[pair % 3].at(step);
      EXPECT_GE(double(one["ts"]) + double(one["dur"]), double(other["ts"]));
    }
  }
}

TEST_F(Traces, AreNvtxRangesTooAndAWindowGatesTheProfiler) {
  const std::string profiler = program("libfake_profiler.so");
  const Environment attached{{"NVTX_INJECTION64_PATH", profiler},
                             {"LIMBER_TRACE_NSIGHT", "true"},
                             {"LIMBER_TRACE_EVERY", "2"}};
  const Trainer trainer =
      walk(3, [](Job& job, std::int64_t) { const auto own = job.scope("own"); }, {.batch_size = 1});
  if (!Nvtx::built()) {
    ASSERT_TRUE(launch(1, 2, trainer, attached));
    EXPECT_THAT(output, HasSubstr("trace.nsight is true, but must be false"));
  }
  LIMBER_NEEDS(Nvtx::built(), "the CUDA toolkit's headers");
  ASSERT_TRUE(launch(1, 0, trainer, attached));
  EXPECT_THAT(output, HasSubstr(") start (ProfilerStep#2 (data wait <fetch > ) (micro-batch <own > "
                                ") (reduce ) (update ) ) stop (ProfilerStep#3 "));
}

class Snapshots : public JobTest {
 protected:
  [[nodiscard]] std::set<std::string> files() const { return files_in(directory() / "memory"); }
  [[nodiscard]] json snapshot(const std::string& file) const {
    return json::parse(read_file(directory() / "memory" / file));
  }
};

TEST_F(Snapshots, HoldHostDeviceLimberAndTrainerMemoryAndOnlyRank0Works) {
  constexpr std::size_t kHeld = 32 << 20;
  const Trainer trainer = [&](Job& job) {
    EXPECT_NE(dlopen(program("libfake_profiler.so").c_str(), RTLD_NOW), nullptr);
    const std::string held(kHeld, 'x');
    int calls = 0;
    const auto cache = job.watch_memory("\"cache\"", [&] { return ++calls, held.size(); });
    const auto broken = job.watch_memory("broken", []() -> std::uint64_t { throw Error("why"); });
    std::ignore = job.watch_memory("gone", [] { return 1; });
    EXPECT_THROW(std::ignore = job.watch_memory("broken", [] { return 1; }), UsageError);
    walk(5)(job);
    EXPECT_EQ(calls, job.rank() == 0 ? 2 : 0);
  };
  ASSERT_TRUE(launch(2, 0, trainer, {{"LIMBER_MEMORY_EVERY", "2"}}));
  ASSERT_THAT(files(), ElementsAre("step_2/rank0.json", "step_4/rank0.json"));
  json taken = snapshot("step_4/rank0.json");
  EXPECT_GE(taken["host"]["resident_bytes"], kHeld);
  EXPECT_GE(taken["host"]["peak_resident_bytes"], taken["host"]["resident_bytes"]);
  EXPECT_GE(taken["limber_bytes"]["gradients"], 250 * sizeof(float));
  EXPECT_EQ(taken["device"], json({{"used_bytes", 700}, {"total_bytes", 1000}}));
  EXPECT_EQ(taken["trainer_bytes"], json({{"\"cache\"", kHeld}, {"broken", nullptr}}));
}

TEST_F(Snapshots, FollowAWindowAcrossAStopOnAllRanksIfAsked) {
  const Environment window{{"LIMBER_MEMORY_START_STEP", "2"},
                           {"LIMBER_MEMORY_END_STEP", "3"},
                           {"LIMBER_MEMORY_ALL_RANKS", "true"}};
  ASSERT_TRUE(launch(2, 143, walk_and_stop(5, 2), window));
  ASSERT_TRUE(launch(2, 0, walk(5), window));
  EXPECT_THAT(files(), ElementsAre("step_2/rank0.json", "step_2/rank1.json", "step_3/rank0.json",
                                   "step_3/rank1.json"));
  EXPECT_TRUE(snapshot("step_3/rank1.json").at("device").is_null());
}

TEST_F(Snapshots, AreTakenWhenMemoryRunsOutWhileTheTrainersObjectsLive) {
  const auto failing_with = []<class Failure>(const Failure& error) -> Trainer {
    return [error](Job& job) {
      const auto cache = job.watch_memory("cache", [] { return 42; });
      walk(5, [error](Job& /*job*/, std::int64_t step) {
        if (step == 3) throw Failure(error);
      })(job);
    };
  };
  ASSERT_TRUE(launch(1, 1, failing_with(Error("another fault"))));
  EXPECT_THAT(files(), ElementsAre());
  for (const Trainer& trainer :
       {failing_with(std::bad_alloc()), failing_with(Error("CUDA out of memory"))}) {
    start_another_job();
    ASSERT_TRUE(launch(1, 75, trainer));
    json taken = snapshot("step_3_out_of_memory/rank0.json");
    EXPECT_EQ(taken["reason"], "out_of_memory");
    EXPECT_EQ(taken["trainer_bytes"]["cache"], 42);
  }
}

}  // namespace
}  // namespace limber::test
