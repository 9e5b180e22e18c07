// The programs that people read Limber's output with, on a job that was preempted and then killed.

#include <csignal>
#include <cstdlib>

#include "support/tools.hpp"
#include "telemetry/fixture.hpp"

namespace limber::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* kHostileName = "<img src=x>&\"é";
constexpr const char* kPython = "LIMBER_PYTHON_TOOLS=$(scripts/python-tools)";

// Empty if there is none.
std::string python() {
  const char* const prefix = std::getenv("LIMBER_PYTHON_TOOLS");
  if (prefix == nullptr || *prefix == '\0') return "";
  const std::string path = std::string(prefix) + "/bin/python";
  return std::filesystem::exists(path) ? path : "";
}

class Readers : public JobTest {
 protected:
  // Steps 1 to 5 on two replicas, 6 to 10 on one, and 6 to 12 again on two.
  void train() {
    const Environment settings{{"LIMBER_TRACE_EVERY", "6"},
                               {"LIMBER_TRACE_ACTIVE", "3"},
                               {"LIMBER_METRICS_EVERY_STEPS", "2"}};
    int number = 0;
    const Trainer trainer = walk(12, [&](Job& job, std::int64_t step) {
      std::this_thread::sleep_for(5ms);
      job.scalar(kHostileName, number);
      if (number == 1 && step == 5) std::raise(SIGTERM);
      if (number == 2 && step == 11 && eventually([&] { return count_scalars() == 6; })) {
        std::raise(SIGKILL);
      }
      if (number == 3 && step == 12) job.finish(kHostileName);
    });
    for (const auto& [replicas, status] : {std::pair{2, 143}, {1, -SIGKILL}, {2, 0}}) {
      ++number;
      Environment environment = settings;
      if (number == 2) environment.erase("LIMBER_TRACE_EVERY");
      ASSERT_TRUE(launch(replicas, status, trainer, environment));
    }
  }

  void run_python(const std::string& script, const Arguments& arguments) {
    Arguments command{python(), source_path("tests/readers/" + script)};
    command.insert(command.end(), arguments.begin(), arguments.end());
    const Outcome outcome = run_command(command, {{"PYTHONUTF8", "1"}});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    output = outcome.out;
  }

  /// What the browser makes of the report on those directories.
  std::string browse(Arguments directories) {
    directories.insert(directories.begin(),
                       {program("limber"), "report", "-o", scratch / "report.html"});
    EXPECT_EQ(run_command(directories).status, 0);
    std::filesystem::copy(source_path("tests/readers/inspect_page.html"), scratch.path(),
                          std::filesystem::copy_options::skip_existing);
    // Its sandbox cannot start as root. No host name resolves, so the browser is offline.
    const Outcome browser = run_command(
        {"chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage",
         "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND",
         "--allow-file-access-from-files", "--user-data-dir=" + (scratch / "profile").string(),
         "--dump-dom", "file://" + (scratch / "inspect_page.html").string()},
        {{"HOME", scratch.path()}});
    EXPECT_EQ(browser.status, 0) << browser.err;
    for (const char* line : {"foreign elements: 0", "overflow at 1200: 0", "overflow at 360: 0"}) {
      EXPECT_THAT(browser.out, HasSubstr(line));
    }
    return browser.out;
  }

 private:
  [[nodiscard]] int count_scalars() const {
    int count = 0;
    for (const std::string& file : files_in(directory() / "tensorboard")) {
      const std::string bytes = read_file(directory() / "tensorboard" / file);
      for (std::size_t at = 0; (at = bytes.find(kHostileName, at + 1)) != std::string::npos;) {
        ++count;
      }
    }
    return count;
  }
};

TEST_F(Readers, TensorBoardShowsOneCurveWithoutTheStepsThatTheCrashUndid) {
  LIMBER_NEEDS(!python().empty(), kPython);
  ASSERT_NO_FATAL_FAILURE(train());
  run_python("read_events.py", {directory() / "tensorboard"});
  EXPECT_THAT(printed_after(kHostileName), ElementsAre(": 2=1 4=1 5=1 6=3 8=3 10=3 12=3"));
  for (const std::string tag : {"throughput", "goodput", "step_time", "sync_time", "data_time",
                                "batch_size", "noise_scale", "gain"}) {
    EXPECT_THAT(printed_after("limber/" + tag + ":"),
                ElementsAre(testing::MatchesRegex("( (2|4|5|6|8|10|12)=[0-9][-+.e0-9]*){7}")))
        << tag;
  }
}

TEST_F(Readers, HolisticTraceAnalysisFindsEveryRankAndStep) {
  LIMBER_NEEDS(!python().empty(), kPython);
  ASSERT_NO_FATAL_FAILURE(train());
  const std::filesystem::path traces = directory() / "traces";
  run_python("read_traces.py", {traces / "step_5", traces / "step_6", traces / "step_12"});
  for (const int rank : {0, 1}) {
    EXPECT_THAT(printed_after(fmt::format("rank {}: reductions in steps ", rank)),
                ElementsAre("4 5", "6", "10 11 12"));
  }
}

TEST_F(Readers, ChromiumDrawsTheReportOfflineWithTheTrainersNamesAsText) {
  LIMBER_NEEDS(run_command({"sh", "-c", "command -v chromium"}).status == 0, "chromium");
  ASSERT_NO_FATAL_FAILURE(train());
  const std::string name = "%3Cimg%20src=x%3E&amp;%22%C3%A9";
  const std::string alone = browse({directory()});
  // By step, the two restarts are at one place.
  for (const std::string& line :
       Arguments{"first: " + name + " by step: 1 lines, 1 restarts",
                 name + " by seconds running: 1 lines, 2 restarts", "Batch%20size by step: 1 lines",
                 "scale by seconds running: 1 lines", "Goodput by replicas: 2 lines",
                 "\nThe bottleneck is ", "\nWhere the time went",
                 "\nMeasured against predicted step times"}) {
    EXPECT_THAT(alone, HasSubstr(line));
  }
  std::filesystem::copy(directory(), scratch / kHostileName,
                        std::filesystem::copy_options::recursive);
  EXPECT_THAT(browse({directory(), scratch / kHostileName}),
              HasSubstr("first: " + name + " by step: 2 lines, 0 restarts"));
}

}  // namespace
}  // namespace limber::test
