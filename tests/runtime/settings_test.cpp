#include <sstream>

#include "launch/settings_reader.hpp"
#include "telemetry/fixture.hpp"

namespace limber::test {
namespace {

using namespace std::chrono_literals;

class SettingsFile : public JobTest {
 protected:
  Settings read(std::string_view file, Variables variables = {}, const Settings& code = {}) {
    write_file(path, file);
    variables.emplace("LIMBER_CONFIG", path);
    return read_settings(code, variables);
  }

  std::string error_in(std::string_view file, const Variables& variables = {}) {
    try {
      read(file, variables);
    } catch (const UsageError& error) {
      return error.what();
    }
    return "no error";
  }

  const std::string path = scratch / "job.toml";
};

TEST_F(SettingsFile, BeatsTheCodeAndYieldsToTheEnvironment) {
  const Settings settings =
      read("[trace]\nevery = 20\nactive = 2\nranks = [1, 3]\n", {{"LIMBER_TRACE_EVERY", "30"}},
           {.trace = {.every = 10, .active = 5, .dir = "from code"}});
  EXPECT_EQ(settings.trace.every, 30);
  EXPECT_EQ(settings.trace.active, 2);
  EXPECT_EQ(settings.trace.dir, "from code");
  EXPECT_THAT(settings.trace.ranks, ElementsAre(1, 3));
  EXPECT_THAT(read("trace.ranks = 1", {{"LIMBER_TRACE_RANKS", "all"}}).trace.ranks, ElementsAre());
}

TEST_F(SettingsFile, MayHaveABomAndCrlf) {
  const Settings settings =
      read("\xEF\xBB\xBF[log]\r\nlevel = \"debug\"\r\n# note\r\n[limit]\r\nseconds = 60\r\n");
  EXPECT_EQ(settings.log.level, "debug");
  EXPECT_EQ(settings.limit.seconds, 60);
}

TEST_F(SettingsFile, TakesLevelsAndSwitchesInAnyCase) {
  EXPECT_EQ(log_level(read("log.level = 'DEBUG'")), LogLevel::kDebug);
  EXPECT_EQ(log_level(read("", {{"LIMBER_LOG_LEVEL", "WARN"}})), LogLevel::kWarning);
  EXPECT_TRUE(read("", {{"LIMBER_MEMORY_ALL_RANKS", "True"}}).memory.all_ranks);
}

TEST_F(SettingsFile, MistakesNameTheirPlaceAndTheFix) {
  const std::map<std::string, std::string> mistakes{
      {"[trace]\nevery = = 1", path + ":2: Error while parsing"},
      {"\n[trace]\nevry = 1", path + ":3: unknown key trace.evry; did you mean trace.every?"},
      {"trace.start = 1", "did you mean trace.start_step?"},
      {"level = 'off'", "did you mean log.level?"},
      {"[profiling]\nranks = 1", "did you mean trace.ranks?"},
      {"memory.ranks = 1", "did you mean memory.all_ranks?"},
      {"metrics.every = 1", "did you mean metrics.every_s"},
      {"[trace]\n[tracing]", path + ":2: unknown key tracing"},
      {"[trace]\n# every = 1", "no error"},
      {"trace.every = 'ten'", path + ":1: trace.every is 'ten', but must be a whole number"},
      {"trace = {start_step = 5, end_step = 4}",
       "trace.end_step is 4, but must be at least trace.start_step, 5"},
      {"memory = {start_step = 5, end_step = 4}", "memory.end_step is 4"},
      {"trace.start_step = 5", "trace.end_step is unset"},
      {"trace = {start_step = 0, end_step = 4}", "trace.start_step is 0"},
      {"trace = {every = 2, active = 3}", "trace.active is 3, but must be at most trace.every"},
      {"trace.ranks = [-1]", "a rank in trace.ranks is -1"},
      {"limit.seconds = nan", "limit.seconds is nan"},
      {"network.wire = 'float16'", "must be float32 or bfloat16"},
      {"log.level = 'loud'", "log.level is \"loud\""},
      {std::string("\xFF\xFE#\0", 4), "UTF-16"}};
  for (const auto& [file, message] : mistakes) EXPECT_THAT(error_in(file), HasSubstr(message));
}

TEST_F(SettingsFile, AVariablesMistakesAreErrorsButAStrangersVariableIsNot) {
  const std::map<Variables::value_type, std::string> mistakes{
      {{"LIMBER_CONFIG", scratch / "absent.toml"}, "must name a file that exists"},
      {{"LIMBER_TRACE_EVERY", "10x"}, "LIMBER_TRACE_EVERY is \"10x\""},
      {{"LIMBER_TRACE_NSIGHT", "maybe"}, "LIMBER_TRACE_NSIGHT is maybe"},
      {{"LIMBER_TRCE_EVERY", "1"}, "did you mean LIMBER_TRACE_EVERY?"},
      {{"LIMBER_TRACE_END", "1"}, "did you mean LIMBER_TRACE_END_STEP?"},
      {{"LIMBER_TRACE", "1"}, "did you mean LIMBER_TRACE_"},
      {{"LIMBER_DRI", "a"}, "did you mean LIMBER_DIR?"},
      {{"LIMBER_BIN", "a"}, "no error"},
      {{"LIMBER_SERVICE_HOST", "a"}, "no error"}};
  for (const auto& [variable, message] : mistakes) {
    EXPECT_THAT(error_in("", {variable}), HasSubstr(message));
  }
}

TEST_F(SettingsFile, IgnoresTheVariablesOfAKubernetesServiceNamedLikeASection) {
  Variables variables{{"LIMBER_METRICS_PORT", "tcp://10.0.0.1:80"}};
  EXPECT_THAT(error_in("", variables), HasSubstr("unknown variable LIMBER_METRICS_PORT"));
  for (const std::string suffix : {"SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_80_TCP_PORT"}) {
    variables["LIMBER_METRICS_" + suffix] = "1";
  }
  EXPECT_EQ(error_in("", variables), "no error");
  variables["LIMBER_METRICS_EVERY"] = "1";
  EXPECT_THAT(error_in("", variables), HasSubstr("unknown variable LIMBER_METRICS_EVERY"));
}

TEST_F(SettingsFile, ABadOneEndsEveryRankBeforeItTrains) {
  write_file(path, "[trace\n");
  ASSERT_TRUE(launch(2, 2, [](Job& /*job*/) { ADD_FAILURE(); }, {{"LIMBER_CONFIG", path}}));
  EXPECT_EQ(printed_after(path + ":1: ").size(), 2);
}

TEST_F(SettingsFile, SetsTheLogLevelOfEveryRankUnderEachLaunchersVariables) {
  for (const std::string level : {"info", "warning"}) {
    write_file(path, fmt::format("log.level = '{}'\ntrace.every = 16", level));
    std::vector<std::string> logs{run_command({program("limber"), "run", "-n", "2", "--dir",
                                               scratch / level, "--", program("ledger_trainer")},
                                              {{"LIMBER_CONFIG", path}})
                                      .err};
    for (const auto& [rank, size] : {std::pair{"RANK", "WORLD_SIZE"},
                                     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
      start_another_job();
      Environment launcher{
          {"LIMBER_DIR", directory()}, {"LIMBER_CONFIG", path}, {size, "2"}, {rank, "0"}};
      Process first({program("ledger_trainer")}, launcher);
      launcher[rank] = "1";
      logs.push_back(run_command({program("ledger_trainer")}, launcher).err);
      ASSERT_EQ(first.wait(), 0) << first.err();
    }
    for (const std::string& log : logs) {
      EXPECT_EQ(log.find("limber[1] info: wrote") != std::string::npos, level == "info") << log;
    }
  }
}

TEST_F(SettingsFile, TheManualListsEveryKeyAndItsSampleIsValid) {
  const std::string manual = read_file(source_path("docs/settings.md"));
  std::istringstream reader(read_file(source_path("runtime/src/launch/settings_reader.cpp")));
  int keys = 0;
  for (std::string line; std::getline(reader, line);) {
    const std::size_t end = line.find("\", &s.");
    if (end == std::string::npos) continue;
    const std::size_t begin = line.find('"') + 1;
    EXPECT_THAT(manual, HasSubstr("\n| `" + line.substr(begin, end - begin) + "` |"));
    ++keys;
  }
  EXPECT_GE(keys, 30);
  const std::size_t sample = manual.find("```toml\n") + 8;
  EXPECT_EQ(read(manual.substr(sample, manual.find("```", sample) - sample)).trace.every, 1000);
}

using Ending = JobTest;

TEST_F(Ending, AnyRankCanFinishTheJobForGoodAtOneStep) {
  for (const int asking : {0, 2}) {
    start_another_job();
    const LedgerOptions options{
        .epochs = 5,
        .at =
            [&](const Moment& moment) {
              Job& job = moment.job;
              if (job.rank() == asking && job.steps() == 20 && moment.place == Place::kBackward) {
                job.finish("a plateau");
              }
            },
        .audit = false};
    ASSERT_TRUE(launch(3, 0, options));
    EXPECT_THAT(printed_after("left at step "), ElementsAre("21", "21", "21"));
    EXPECT_THAT(output, HasSubstr("finishing at step 21: a plateau"));
    EXPECT_EQ(saved().step, 21);
    EXPECT_EQ(saved().finish_reason, "a plateau");
    ASSERT_TRUE(launch(2, 0, options));
    EXPECT_THAT(printed_after("left at step "), ElementsAre("21", "21"));
  }
}

TEST_F(Ending, AFinishAfterAnEvaluationBeginsNoFurtherEpoch) {
  const auto finish = [](const Moment& moment) {
    if (moment.place == Place::kEpochEnd && moment.job.rank() == 1) moment.job.finish("accurate");
  };
  ASSERT_TRUE(launch(2, 0, LedgerOptions{.epochs = 5, .at = finish}));
  EXPECT_THAT(printed_after("left at step "), ElementsAre("16", "16"));
  EXPECT_THAT(output, Not(HasSubstr("epoch 1 audited")));
  EXPECT_EQ(saved().finish_reason, "accurate");
}

TEST_F(Ending, AStepLimitCanBeRaisedWithoutChangingTheResult) {
  const auto up_to = [&](const std::string& steps) {
    EXPECT_TRUE(launch(2, 0, [](Job& job) { train_ledger(job, {.audit = false}); },
                       {{"LIMBER_LIMIT_STEPS", steps}}));
    EXPECT_THAT(printed_after("left at step "), ElementsAre(steps, steps));
    EXPECT_EQ(std::to_string(saved().step), steps);
    return printed_after("weights_hash").at(0);
  };
  const std::string unbroken = up_to("25");
  start_another_job();
  for (const char* steps : {"5", "5", "16"}) EXPECT_NE(up_to(steps), unbroken);
  EXPECT_EQ(up_to("25"), unbroken);
}

TEST_F(Ending, AWallTimeLimitStopsAnEndlessJobWithASave) {
  const auto began = Clock::now();
  const auto pace = [](Job& /*job*/, std::int64_t /*step*/) { std::this_thread::sleep_for(1ms); };
  ASSERT_TRUE(launch(2, 143, walk(1'000'000'000, pace), {{"LIMBER_LIMIT_SECONDS", "1"}}));
  EXPECT_GT(seconds_since(began), 0.15) << "it stopped far too early";
  EXPECT_THAT(output, HasSubstr(fmt::format("stopped after step {}; it is saved", saved().step)));
}

TEST_F(Ending, AWallTimeLimitLeavesRoomForSlowSteps) {
  const auto pace = [](Job& /*job*/, std::int64_t /*step*/) { std::this_thread::sleep_for(500ms); };
  ASSERT_TRUE(launch(2, 143, walk(100, pace), {{"LIMBER_LIMIT_SECONDS", "2.5"}}));
  EXPECT_LE(saved().step, 2);
  EXPECT_THAT(output, HasSubstr("stopping in time for limit.seconds (2.5)"));
}

}  // namespace
}  // namespace limber::test
