#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>

#include "limber/base/internal/descriptor.hpp"
#include "limber/metrics/internal/history.hpp"
#include "limber/metrics/internal/output_files.hpp"
#include "telemetry/fixture.hpp"

namespace limber::test {
namespace {

using namespace std::chrono_literals;
using testing::ContainsRegex;

void take_2_ms(Job& /*job*/, std::int64_t /*step*/) {
  std::this_thread::sleep_for(2ms);
}

class Metrics : public JobTest {
 protected:
  [[nodiscard]] std::vector<Point> points() const {
    std::vector<std::string> notes;
    std::vector<Point> all;
    for (const LaunchHistory& launch : read_history(directory(), notes)) {
      std::ranges::copy_if(launch.points, std::back_inserter(all),
                           [](const Point& point) { return !point.values.empty(); });
    }
    EXPECT_THAT(notes, ElementsAre());
    return all;
  }
};

TEST_F(Metrics, AverageTheStepsSinceTheLastPointAndContinueAfterARestart) {
  const Trainer trainer = walk(12, [](Job& job, std::int64_t step) {
    take_2_ms(job, step);
    job.scalar("loss", static_cast<double>(step + 100 * job.rank()));
    if (step == 6) job.request_stop();
  });
  ASSERT_TRUE(launch(2, 143, trainer, {{"LIMBER_METRICS_EVERY_STEPS", "4"}}));
  ASSERT_TRUE(launch(3, 0, trainer, {{"LIMBER_METRICS_EVERY_STEPS", "4"}}));
  std::vector<std::string> seen;
  for (const Point& point : points()) {
    const auto& values = point.values;
    seen.push_back(fmt::format("step {}, loss {}, on {}", point.step,
                               point.scalars.at("loss").value, values.at("replicas")));
    EXPECT_EQ(values.at("batch_size"), 6);
    EXPECT_EQ(values.at("gain"), 1);
    EXPECT_GT(values.at("noise_scale"), 0);
    EXPECT_NEAR(values.at("throughput") * values.at("step_time"), 6, 1e-6);
    EXPECT_DOUBLE_EQ(values.at("goodput"), values.at("throughput"));
    EXPECT_GE(values.at("step_time") - values.at("sync_time") - values.at("data_time"), 0.002);
  }
  EXPECT_THAT(seen, ElementsAre("step 4, loss 2.5, on 2", "step 6, loss 5.5, on 2",
                                "step 8, loss 7.5, on 3", "step 12, loss 10.5, on 3"));
  EXPECT_EQ(files_in(directory() / "tensorboard").size(), 2);
}

TEST_F(Metrics, DiscountGoodputAboveTheReferenceBatchAndCanLeaveOutTensorBoard) {
  ASSERT_TRUE(launch(2, 0, walk(40, {}, {.batch_size = 64, .reference_batch_size = 2}),
                     {{"LIMBER_METRICS_TENSORBOARD", "false"}}));
  const auto values = points().back().values;
  EXPECT_LT(values.at("gain"), 32);
  EXPECT_NEAR(values.at("goodput") / values.at("throughput"), values.at("gain") / 32, 1e-9);
  EXPECT_FALSE(exists(directory() / "tensorboard"));
}

TEST_F(Metrics, RefuseAScalarThatWouldPassForLimbers) {
  ASSERT_TRUE(launch(1, 2, [](Job& job) { job.scalar("limber/gain", 1); }));
  EXPECT_THAT(output, HasSubstr("must not start with limber/"));
}

TEST_F(Metrics, ProgressIsPlainLinesInALog) {
  ASSERT_TRUE(launch(2, 0, walk(10, take_2_ms), {{"LIMBER_LOG_PROGRESS_SECONDS", "0.001"}}));
  EXPECT_THAT(printed_after("info: step 5, "),
              ElementsAre(ContainsRegex("^epoch 0, batch 6, [0-9.k]+ samples/s, 50%, .* left$")));
  EXPECT_THAT(output, Not(HasSubstr("\r")));
}

TEST_F(Metrics, ProgressIsOneRedrawnLineOnATerminal) {
  const Descriptor terminal(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK));
  ASSERT_EQ(unlockpt(terminal.get()), 0);
  const Descriptor screen(open(ptsname(terminal.get()), O_RDWR | O_NOCTTY));
  const auto on_the_terminal = [&] {
    dup2(screen.get(), STDERR_FILENO);
    return run(walk(1'000'000, take_2_ms));
  };
  Process trainer(on_the_terminal, {{"LIMBER_DIR", directory()}, {"TERM", "xterm"}});
  std::string shown;
  EXPECT_TRUE(eventually([&] {
    std::array<char, 256> chunk{};
    shown.append(chunk.data(), std::max<ssize_t>(0, read(terminal.get(), chunk.data(), 256)));
    return testing::Value(shown, ContainsRegex("samples/s, 0%, [^\n]* left\x1b\\[K\rstep [0-9]"));
  })) << shown;
}

TEST_F(Metrics, NameAStragglerInTheLogAndTheReport) {
  const Trainer trainer = walk(1'000'000, [](Job& job, std::int64_t /*step*/) {
    if (job.rank() == 1) std::this_thread::sleep_for(30ms);
  });
  Cluster cluster(3, directory(), [&](int /*rank*/) { return run(trainer); });
  cluster[0].await_output("rank 1 is a straggler");
  cluster[0].signal(SIGTERM);
  ASSERT_TRUE(cluster.all_exit_with(143));
  EXPECT_THAT(cluster.output(), HasSubstr("balance_replicas would give it fewer samples"));
  EXPECT_THAT(run_command({program("limber"), "report", directory()}).out,
              HasSubstr("Rank 1 is persistently slower"));
}

class Report : public JobTest {
 protected:
  std::string page() {
    const Outcome outcome = run_command({program("limber"), "report", directory()});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_file(directory() / "report.html");
  }

  /// A launch that takes 2 s to start, and then 0.1 s for each step. Every tenth has a point, whose
  /// loss is `loss`.
  void record(int generation, const LaunchHistory& launch, std::int64_t last_step, double loss,
              std::optional<int> exit_code = {}) {
    RecordFile file(history_file(directory(), generation), encode_launch_line(launch));
    for (std::int64_t step = launch.step + 10; step <= last_step; step += 10) {
      Point point{.step = step, .scalars = {{"loss", {step, loss}}, {"accuracy", {step, 0.5}}}};
      point.seconds.of(Activity::kStartUp) = 2;
      point.seconds.of(Activity::kCompute) = static_cast<double>(step - launch.step) / 10;
      point.time = launch.time + 2 + point.seconds.of(Activity::kCompute);
      if (step == last_step) point.exit_code = exit_code;
      file.append(encode_point_line(point));
    }
  }
};

/// The page's first chart that is in an element of that class.
std::string chart_in(const std::string& page, const std::string& kind) {
  const std::size_t start = page.find("<div class=" + kind);
  return page.substr(start, page.find("</svg>", start) - start);
}

TEST_F(Report, OpensWithTheLossAndLeavesOutUndoneStepsOnlyByStep) {
  record(1, {.time = 0, .step = 0}, 50, 1, 143);
  record(2, {.time = 10, .step = 50}, 100, 80);
  record(3, {.time = 20, .step = 50}, 120, 2, 0);
  const std::string text = page();
  EXPECT_THAT(text, HasSubstr("Finished at step 120, on 1 replica and 1 node, after 29 s and 2 "
                              "restarts. At least 50 steps had to be taken again."));
  EXPECT_EQ(text.find("<figure>"),
            text.find("<figure><figcaption><b>loss</b> <span class=muted>latest 2<"));
  EXPECT_THAT(chart_in(text, "by-step"), HasSubstr("end\">2</text>"));
  EXPECT_THAT(chart_in(text, "by-step"), Not(HasSubstr("end\">50</text>")));
  EXPECT_THAT(chart_in(text, "by-time"), HasSubstr("end\">50</text>"));
  EXPECT_THAT(text, HasSubstr("It ran for 23 s; the 6 s of waiting"));
  EXPECT_THAT(text, HasSubstr("in all</td><td>29 s<"));
  double percents = 0;
  for (std::size_t at = 0; (at = text.find("%</td><td class=bar>", at + 1)) != std::string::npos;) {
    percents += std::stod(text.substr(text.rfind('>', at) + 1));
  }
  EXPECT_NEAR(percents, 100, 1e-9);
}

TEST_F(Report, KeepsItsTotalsWhenTheClockJumps) {
  for (const double jump : {-1e6, 0.0, 1e6}) {
    start_another_job();
    record(1, {.time = 2e9, .step = 0, .boot_id = "a", .steady_time = 500}, 100, 1, 143);
    record(2, {.time = 2e9 + 15 + jump, .step = 100, .boot_id = "a", .steady_time = 515}, 200, 1,
           0);
    EXPECT_THAT(page(), HasSubstr("after 27 s and 1 restart.")) << jump;
  }
  start_another_job();
  record(1, {.time = 2e9, .step = 0, .boot_id = "a"}, 100, 1, 143);
  record(2, {.time = 1e9, .step = 100, .boot_id = "b"}, 200, 1);
  record(3, {.time = 3e9, .step = 200, .live = true, .boot_id = "c"}, 300, 1, 0);
  EXPECT_THAT(page(), HasSubstr("after 36 s, 1 live resize and 1 restart."));
  EXPECT_THAT(page(), HasSubstr("the totals leave out 2 waits"));
}

TEST_F(Report, RecordsASteadyClockAndCountsNoRestartForARerunOrAResize) {
  ASSERT_TRUE(launch(1, 0, walk(1)));
  std::vector<std::string> notes;
  const LaunchHistory real = read_history(directory(), notes).at(0);
  EXPECT_FALSE(real.boot_id.empty());
  EXPECT_NEAR(real.steady_time, Seconds(Clock::now().time_since_epoch()).count(),
              kPatience.count());

  start_another_job();
  record(1, {.time = 0, .step = 0}, 100, 1, 0);
  record(2, {.time = 5000, .step = 100}, 200, 1);
  record(3, {.time = 5013, .step = 190, .live = true}, 300, 1, 0);
  const std::string text = page();
  EXPECT_THAT(text, HasSubstr("after 38 s, 1 live resize, 1 rerun and 0 restarts."));
  EXPECT_THAT(text, HasSubstr("resizing</td><td>4 s<"));
  EXPECT_THAT(text, Not(HasSubstr("to restarts")));
}

TEST_F(Report, LeavesOutWhatAFrozenLaunchWroteAfterItWasTakenOver) {
  record(1, {.time = 0, .step = 0, .boot_id = "a", .steady_time = 0}, 1000, 1, 1);
  record(2, {.time = 12, .step = 100, .boot_id = "a", .steady_time = 11.5}, 200, std::nan(""), 0);
  const std::string text = page();
  EXPECT_THAT(text, HasSubstr("after 24 s and 1 restart."));
  EXPECT_THAT(text, HasSubstr("latest not finite; 10 points not finite"));
}

TEST_F(Report, ComparesRunsUnderNamesThatTellThemApart) {
  Arguments command{"env", "--chdir", scratch.path(), program("limber"), "report"};
  int steps = 0;
  for (const std::string name : {"fast/run", "slow/run", "[a,\x1b<b>]"}) {
    steps += 100;
    record(1, {}, steps, steps / 1000.0, 143);
    create_directories((scratch / name).parent_path());
    std::filesystem::rename(directory(), scratch / name);
    command.push_back(name);
  }
  const Outcome outcome = run_command(command);
  EXPECT_THAT(outcome.out, HasSubstr("\n[a,\\x1b<b>]: The bottleneck is computing")) << outcome.err;
  const std::string text = read_file(scratch / "comparison.html");
  EXPECT_THAT(text, HasSubstr("<th>latest loss</th><th>latest accuracy</th>"));
  EXPECT_THAT(
      text,
      HasSubstr(">fast/run</td><td>0.1</td><td>0.5</td><td>stopped</td><td>100</td><td>12 s<"));
  EXPECT_THAT(
      text,
      HasSubstr(">slow/run</td><td>0.2</td><td>0.5</td><td>stopped</td><td>200</td><td>22 s<"));
  EXPECT_THAT(text, HasSubstr(">[a,\uFFFD&#60;b&#62;]</td><td>0.3<"));
  EXPECT_THAT(chart_in(text, "by-step"), ContainsRegex("line run0.*line run1.*line run2"));
}

TEST_F(Report, AccountsForTheTimeThatACrashCost) {
  const auto point = [](double time, std::int64_t step, double start_up, double compute) {
    Point result{.time = time, .step = step};
    result.seconds.of(Activity::kStartUp) = start_up;
    result.seconds.of(Activity::kCompute) = compute;
    return encode_point_line(result);
  };
  // Killed at step 100, it waits for 50 s and resumes after step 75.
  RecordFile(history_file(directory(), 1), encode_launch_line({.time = 0, .step = 0}))
      .append(point(12, 50, 2, 10) + point(22, 100, 2, 20));
  RecordFile(history_file(directory(), 2), encode_launch_line({.time = 72, .step = 75}))
      .append(point(100, 200, 3, 25));
  const std::string text = page();
  EXPECT_THAT(text, HasSubstr("The bottleneck is waiting for restarts, at 50% of the time"));
  EXPECT_THAT(text, HasSubstr("Apart from restarts, it is computing micro-batches"));
  EXPECT_THAT(text, HasSubstr("computing micro-batches</td><td>40 s<"));
  EXPECT_THAT(text, HasSubstr("work lost to restarts</td><td>5 s<"));
  EXPECT_THAT(text, HasSubstr("starting again after restarts</td><td>3 s<"));
  EXPECT_THAT(text, HasSubstr("Lost to restarts in all: 58 s"));
}

TEST_F(Report, NamesASlowLoaderWhileTheJobRunsWithoutACheckpoint) {
  struct Slow : Indices {
    [[nodiscard]] Batch fetch(const FetchRequest& request) const {
      std::this_thread::sleep_for(20ms);
      return Indices::fetch(request);
    }
  };
  const Trainer trainer = [](Job& job) {
    const Slow data{{1'000'000}};
    DataLoader train(job, "train", data, {.batch_size = 2});
    Gradients gradients(job, 1);
    train_pass(train, gradients);
  };
  Cluster cluster(1, directory(), [&](int /*rank*/) { return run(trainer); });
  ASSERT_TRUE(eventually([&] { return exists(directory() / kHistoryFolder / kRecentRecordFile); }));
  std::string text;
  EXPECT_TRUE(eventually([&] {
    text = page();
    return testing::Value(text, HasSubstr("The bottleneck is waiting for data")) &&
           testing::Value(text, HasSubstr("<th>predicted</th>"));
  })) << text;
  EXPECT_THAT(text, Not(HasSubstr("id=\"notes\"")));
  EXPECT_THAT(text, HasSubstr("Running at step"));
  EXPECT_TRUE(cluster[0].running());
}

TEST_F(Report, WorksOnAnEmptyAYoungAndADamagedJob) {
  create_directory(directory());
  EXPECT_THAT(page(), HasSubstr("No job has run here yet"));
  ASSERT_TRUE(launch(1, 0, [](Job& /*job*/) {}));
  EXPECT_THAT(page(), HasSubstr("no bottleneck to name"));
  ASSERT_TRUE(launch(1, 0, walk(1)));
  EXPECT_THAT(page(), HasSubstr("Finished at step 1,"));
  write_file(history_file(directory(), 9), "not JSON\n");
  write_file(directory() / kHistoryFolder / kRecentRecordFile, "{");
  const std::string text = page();
  EXPECT_THAT(text, HasSubstr("left out 1 damaged line"));
  EXPECT_THAT(text, Not(ContainsRegex("[^a-z](nan|inf)[^a-z]")));
}

TEST_F(Report, AndMergeExplainTheirUsage) {
  const std::string limber = program("limber");
  EXPECT_THAT(run_command({limber, "report", "--help"}).out,
              ContainsRegex("Example:\n *limber report "));
  EXPECT_THAT(run_command({limber, "trace", "merge", "--help"}).out,
              ContainsRegex("Example:\n *limber trace merge "));
  EXPECT_EQ(run_command({limber, "report", scratch / "absent"}).status, 2);
  EXPECT_EQ(run_command({limber, "trace", "split", scratch.path()}).status, 2);
  EXPECT_EQ(run_command({limber, "report", scratch.path(), "-o", scratch / "no/page"}).status, 1);
  EXPECT_THAT(run_command({limber, "report", scratch.path(), "-o", "/dev/stdout"}).out,
              testing::EndsWith("</html>\n"));
}

}  // namespace
}  // namespace limber::test
