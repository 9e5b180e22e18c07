// A job that starts from the states of another.

#include <fstream>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

/// Takes 6 steps, each of which adds 1 to every state.
Trainer counter(const std::vector<std::string>& names, std::int64_t stop_at = 0) {
  return [=](Job& job) {
    std::map<std::string, int> values;
    std::vector<Tracked> handles;
    handles.reserve(names.size());
    for (const std::string& name : names) handles.push_back(job.track(name, values[name]));
    const Indices data{12};
    DataLoader train(job, "train", data, {.batch_size = 4});
    Gradients gradients(job, 1);
    job.log("restored {}, resumed {}", handles.front().restored(), job.resumed());
    for ([[maybe_unused]] const int epoch : job.epochs(2)) {
      for (auto& step : train) {
        if (step.number() == stop_at) job.request_stop();
        if (!step.reduce(gradients)) continue;
        for (auto& [name, value] : values) ++value;
      }
    }
    for (const auto& [name, value] : values) {
      EXPECT_EQ(job.group().broadcast(value), value);
      job.log("ended with {} {}", name, value);
    }
  };
}

std::map<fs::path, fs::file_time_type> listing(const fs::path& folder) {
  std::map<fs::path, fs::file_time_type> times{{folder, last_write_time(folder)}};
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    times[entry] = entry.last_write_time();
  }
  return times;
}

class Init : public JobTest {
 protected:
  void SetUp() override {
    ASSERT_TRUE(launch(2, 143, counter({"model", "rate"}, 2)));
    ASSERT_TRUE(launch(1, 0, counter({"model", "rate"})));
    source = directory();
    for (const auto& entry : fs::directory_iterator(source / "checkpoints"))
      checkpoints.insert(entry);
    start_another_job();
  }

  [[nodiscard]] static Environment from(const fs::path& path, const std::string& states = "") {
    return {{"LIMBER_INIT_FROM", path}, {"LIMBER_INIT_STATES", states}};
  }
  [[nodiscard]] std::vector<std::string> ending() const { return printed_after("ended with "); }

  fs::path source;
  std::set<fs::path> checkpoints;
};

TEST_F(Init, TakesEveryStateButNotThePositionAndLeavesTheOtherJobUntouched) {
  const auto before = listing(source);
  ASSERT_TRUE(launch(3, 0, counter({"model", "rate", "head"}), from(source)));
  EXPECT_THAT(ending(), ElementsAre("head 6", "model 12", "rate 12"));
  EXPECT_THAT(output, HasSubstr("restored true, resumed false"));
  EXPECT_THAT(output, HasSubstr(R"(has given "model", "rate"; starting afresh: "head")"));
  EXPECT_EQ(saved().step, 6);
  EXPECT_EQ(listing(source), before);
}

TEST_F(Init, TakesOnlyTheStatesNamedAndIsIgnoredOnceTheJobHasACheckpoint) {
  ASSERT_TRUE(launch(2, 143, counter({"model", "rate"}, 1), from(source, "model")));
  fs::remove_all(source);
  ASSERT_TRUE(launch(1, 0, counter({"model", "rate"}), from(source, "model, no such state")));
  EXPECT_THAT(ending(), ElementsAre("model 12", "rate 6"));
}

TEST_F(Init, TakesOneCheckpointUnderAnyNameEvenWithoutAJobDirectory) {
  fs::rename(*checkpoints.begin(), source / "checkpoints/best");
  Environment environment = from(source / "checkpoints/best/");
  environment["LIMBER_DIR"] = "";
  Process alone([] { return run(counter({"model", "rate"})); }, environment);
  EXPECT_EQ(alone.wait(), 0) << alone.err();
  EXPECT_THAT(alone.out(), HasSubstr("ended with model 8\n"));
}

TEST_F(Init, KeepsAStateThatIsFirstTrackedAfterARestart) {
  ASSERT_TRUE(launch(2, 143, counter({"model"}, 4), from(source)));
  EXPECT_THAT(output, HasSubstr(R"(also given "rate", which the trainer does not track)"));
  ASSERT_TRUE(launch(2, 0, counter({"model", "rate"}), from(source)));
  EXPECT_THAT(ending(), ElementsAre("model 12", "rate 8"));
}

TEST_F(Init, SkipsADamagedCheckpointOfAJobButRefusesOneThatIsNamed) {
  std::ofstream(*checkpoints.rbegin() / "states.bin") << "damage";
  ASSERT_TRUE(launch(2, 1, counter({"model", "rate"}), from(*checkpoints.rbegin())));
  EXPECT_THAT(output, HasSubstr("init.from: cannot read"));
  ASSERT_TRUE(launch(2, 0, counter({"model", "rate"}), from(source)));
  EXPECT_THAT(output, HasSubstr("skipping the damaged checkpoint"));
  EXPECT_THAT(ending(), ElementsAre("model 8", "rate 8"));
}

TEST_F(Init, NoticesNamesThatDoNotMatchAfterAStopInSetUpAndInAnEvaluation) {
  const Trainer stopped = [](Job& job) {
    job.request_stop();
    counter({"net"})(job);
  };
  ASSERT_TRUE(launch(2, 143, stopped, from(source)));
  ASSERT_TRUE(launch(2, 2, counter({"net"}), from(source)));
  EXPECT_THAT(output, HasSubstr("states are matched by name"));

  start_another_job();
  const Trainer evaluator = [](Job& job) {
    const Indices data{4};
    EvalLoader test(job, "test", data, {.local_batch_size = 2});
    for (auto& step : test) step.add("samples", step.size());
  };
  EXPECT_TRUE(launch(2, 2, evaluator, from(source)));
}

TEST_F(Init, NeverTrainsFromScratchByMistake) {
  const std::vector<std::pair<Environment, std::string>> mistakes = {
      {from(scratch / "missing"), "must be a checkpoint, or a job directory that has one"},
      {from(directory()), "must be a checkpoint, or a job directory that has one"},
      {from(source, "modle"), R"(which has "model", "rate")"},
      {from(source, "limber.job"), R"(which has "model", "rate")"},
      {from(source, "model,,rate"), "must be names such as"},
      {from("", "model"), "init.from is unset, but must be given with init.states"},
      {from(source), R"(the trainer tracks "net"; states are matched by name)"},
      {{{"LIMBER_INIT_FORM", source}}, "did you mean LIMBER_INIT_FROM"}};
  for (const auto& [environment, message] : mistakes) {
    EXPECT_TRUE(launch(2, 2, counter({"net"}), environment));
    EXPECT_THAT(output, HasSubstr(message));
  }
  // None has left a checkpoint that would now be resumed.
  write_file(scratch / "tune.toml",
             fmt::format("[init]\nfrom = '{}'\nstates = ['rate']", source.string()));
  ASSERT_TRUE(launch(2, 0, counter({"model", "rate"}),
                     {{"LIMBER_CONFIG", scratch / "tune.toml"}, {"LIMBER_INIT_SCALE", "own"}}));
  EXPECT_THAT(ending(), ElementsAre("model 6", "rate 12"));
}

}  // namespace
}  // namespace limber::test
