#include <gmock/gmock.h>
#include <sys/resource.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <future>
#include <nlohmann/json.hpp>

#include "limber/base/error.hpp"
#include "limber/metrics/internal/output_queue.hpp"
#include "limber/metrics/internal/straggler.hpp"
#include "limber/metrics/internal/tensorboard.hpp"
#include "limber/metrics/internal/trace_merge.hpp"
#include "limber/metrics/internal/tracer.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "support/process.hpp"

namespace limber::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

std::string hex(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) text += fmt::format("{:02x}", byte);
  return text;
}

TEST(EventFile, MatchesTheKnownEncodingAndChecksum) {
  EXPECT_EQ(hex(encode_scalar_event(1.0, 3, "a", 2.0)),
            "09000000000000f03f10032a0a0a080a01611500000040");
  EXPECT_THAT(hex(frame_record("123456789")),
              testing::MatchesRegex("0900000000000000.{8}313233343536373839e5b08ac7"));
}

TEST(EventFile, OfARestartSortsLastEvenIfTheClockWentBack) {
  const Scratch scratch;
  EventFile(scratch.path(), 2000, 0).write({.step = 1, .values = {{"first", 1}}});
  EventFile(scratch.path(), 1000, 1).write({.step = 2, .values = {{"second", 1}}});
  EXPECT_THAT(read_file(scratch / "events.out.tfevents.0000002000.limber"), HasSubstr("first"));
  EXPECT_THAT(read_file(scratch / "events.out.tfevents.0000002001.limber"), HasSubstr("second"));
}

TEST(RecordFile, StaysWholeWhenTheDiskFillsInsideARecord) {
  const Scratch scratch;
  const auto append_to_a_small_disk = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit small{1000, 1000};
    setrlimit(RLIMIT_FSIZE, &small);
    RecordFile file(scratch / "records", "header;");
    file.append("one;");
    EXPECT_THROW(file.append(std::string(2000, 'x')), Error);
    file.append("two;");
    return 0;
  };
  EXPECT_EQ(Process(append_to_a_small_disk, {}).wait(), 0);
  EXPECT_EQ(read_file(scratch / "records"), "header;one;two;");
}

TEST(History, SkipsDamagedLinesWithANoteAndAHalfWrittenOneWithout) {
  const Scratch scratch;
  const std::string line = encode_point_line({.step = 7, .scalars = {{"\"loss\"\n", {6, NAN}}}});
  RecordFile(history_file(scratch.path(), 1), encode_launch_line({.replicas = 3}))
      .append(line + "{\"time\": []}\n" + line + line.substr(0, 20));
  std::vector<std::string> notes;
  const std::vector<LaunchHistory> launches = read_history(scratch.path(), notes);
  ASSERT_EQ(launches.size(), 1);
  EXPECT_EQ(launches[0].replicas, 3);
  ASSERT_EQ(launches[0].points.size(), 2);
  EXPECT_TRUE(std::isnan(launches[0].points[1].scalars.at("\"loss\"\n").value));
  EXPECT_THAT(notes, ElementsAre(HasSubstr("left out 1 damaged line")));
}

class Queue : public testing::Test {
 protected:
  Logger log() {
    return {[this](LogLevel, std::string_view line) {
              const std::scoped_lock lock(mutex_);
              lines.emplace_back(line);
            },
            LogLevel::kInfo};
  }

  // A write that lasts until `disk` has a value.
  std::function<std::string()> blocked_write() {
    return [freed = disk.get_future().share(), began = began_] {
      began->store(true);
      freed.wait();
      return "wrote the first";
    };
  }
  [[nodiscard]] bool blocked() const { return began_->load(); }

  std::promise<void> disk;
  std::vector<std::string> lines;

 private:
  std::mutex mutex_;
  std::shared_ptr<std::atomic<bool>> began_ = std::make_shared<std::atomic<bool>>();
};

TEST_F(Queue, DropsWhatExceedsItsBoundAndWritesTheRestInOrder) {
  {
    OutputQueue queue(log(), {.max_bytes = 20'000, .patience = kPatience});
    queue.submit("the first", 10'000, blocked_write());
    queue.submit("the second", 10'000, []() -> std::string { throw Error("no space"); });
    queue.submit("the third", 1, [] { return "wrote the third"; });
    disk.set_value();
  }
  EXPECT_THAT(lines, ElementsAre("dropped the third: the disk cannot keep up", "wrote the first",
                                 "dropped the second: no space (2 dropped so far)"));
}

TEST_F(Queue, ThinsOutItsWarningsButEndsWithTheFullCount) {
  {
    OutputQueue queue(log(), {.patience = kPatience});
    for (int i = 1; i <= 7; ++i) {
      queue.submit(std::to_string(i), 1, []() -> std::string { throw Error("full"); });
    }
  }
  EXPECT_THAT(lines, ElementsAre("dropped 1: full", HasSubstr("dropped 2:"),
                                 HasSubstr("dropped 4:"), "dropped 7: full (7 dropped so far)"));
}

TEST_F(Queue, LeavesABlockedWriteBehind) {
  {
    OutputQueue queue(log(), {.patience = Seconds(0)});
    queue.submit("the first", 1, blocked_write());
    ASSERT_TRUE(eventually([&] { return blocked(); }));
    queue.submit("the second", 1, [] { return "wrote the second"; });
  }
  disk.set_value();
  EXPECT_THAT(lines, ElementsAre("dropped the second: the disk is blocked",
                                 HasSubstr("dropped the first: the disk did not take it")));
}

TEST(Tracer, RecordsOnlyInAWindowAndKeepsRoomForTheSteps) {
  Tracer tracer(4000);
  EXPECT_FALSE(tracer.on);
  {
    const TraceScope scope(tracer, "before");
  }
  tracer.open(Clock::now());
  const auto flood = [&] {
    for (int i = 0; i < 500; ++i) const TraceScope scope(tracer, "inside");
  };
  std::thread other(flood);
  flood();
  other.join();
  tracer.add_to_steps("step", Clock::now(), Clock::now());
  const Trace trace = tracer.close();
  EXPECT_FALSE(tracer.on);
  EXPECT_LE(trace.bytes, 4000);
  EXPECT_EQ(trace.spans.front().name, "inside");
  EXPECT_EQ(trace.spans.back().name, "step");
  EXPECT_EQ(std::ssize(trace.spans) + trace.dropped, 1001);
}

TEST(Tracer, CutsAScopeAtTheEdgesOfEachWindowThatItCrosses) {
  Tracer tracer;
  tracer.warm_up();
  std::optional<TraceScope> scope(std::in_place, tracer, "over before the window");
  scope.emplace(tracer, "long");
  tracer.open(Clock::now());
  const Trace first = tracer.close(Clock::now());
  scope.reset();
  const Trace second = tracer.close();
  ASSERT_EQ(first.spans.size(), 1);
  ASSERT_EQ(second.spans.size(), 1);
  EXPECT_EQ(first.spans[0].name, "long");
  EXPECT_EQ(first.spans[0].begin, first.opened);
  EXPECT_EQ(second.spans[0].begin, first.spans[0].end);
  EXPECT_EQ(second.opened_by_wall_clock - first.opened_by_wall_clock, second.opened - first.opened);
}

class Merge : public testing::Test {
 protected:
  // One step, whose reduction ends `late` after rank 0's, by a clock that is `skew` ahead.
  void record(int step, TraceOrigin origin, Clock::duration skew, Clock::duration late = 0us) {
    const Clock::time_point begin(step * 1s);
    const Trace trace{
        .opened = begin,
        .opened_by_wall_clock =
            std::chrono::system_clock::time_point(1'000'000h + step * 1s + skew),
        .tracks = {"steps"},
        .spans = {{kReduceSpan, kStepTrack, begin + (origin.rank + 1) * 100us, begin + 1ms + late},
                  {fmt::format("ProfilerStep#{}", step), kStepTrack, begin, begin + 2ms}}};
    write_unused_name(scratch / fmt::format("step_{}", step), fmt::format("rank{}", origin.rank),
                      kTraceExtension, encode_trace(trace, origin));
  }

  // The microseconds from the first step's start to that of each, by step and rank.
  std::vector<double> starts() {
    merged = merge_traces(find_traces(scratch.path()));
    std::vector<double> times;
    const json root = json::parse(merged.json);
    for (const json& event : root.at("traceEvents")) {
      if (event.value("cat", "") == "user_annotation") times.push_back(event.at("ts"));
    }
    const double first = times.at(0);
    for (double& time : times) time -= first;
    return times;
  }

  Scratch scratch;
  MergedTrace merged;
};

TEST_F(Merge, AlignsTheClocksOfOtherNodesAndTrustsASharedOne) {
  for (const int step : {9, 10}) {
    record(step, {.rank = 0, .node = 0}, 0s);
    record(step, {.rank = 1, .node = 0}, 0s, 50us);
    record(step, {.rank = 2, .node = 2}, -3s);
    record(step, {.rank = 3, .node = 3}, 1000h);
  }
  EXPECT_THAT(starts(), ElementsAre(0, 0, 0, 0, 1e6, 1e6, 1e6, 1e6));
  EXPECT_EQ(merged.ranks, 4);
}

TEST_F(Merge, KeepsARepeatedStepApartAndLeavesOutADamagedFile) {
  record(1, {.launch = 1}, 0s);
  record(1, {.launch = 2}, 5s);
  write_file(scratch / "step_1/rank1.pt.trace.json", "{\"traceEvents\": [");
  EXPECT_THAT(starts(), ElementsAre(0, 5e6));
  EXPECT_THAT(merged.notes, ElementsAre(HasSubstr("rank1.pt.trace.json")));
}

TEST(Stragglers, AreNamedOnlyWhenTheyPersistAndThenSeldom) {
  StragglerDetector detector;
  const auto named_in = [&](int rounds, const std::vector<double>& seconds) {
    std::vector<int> ranks;
    for (int round = 0; round < rounds; ++round) {
      for (const Straggler& slow : detector.observe(seconds, 1)) ranks.push_back(slow.rank);
    }
    return ranks;
  };
  EXPECT_THAT(named_in(3, {0.1, 0.1, 0.5}), ElementsAre());
  EXPECT_THAT(named_in(50, {0.1, 0.11, 0.12}), ElementsAre());
  EXPECT_THAT(named_in(50, {1e-6, 1e-6, 1e-5}), ElementsAre());
  EXPECT_THAT(named_in(3, {0.1, 0.1, 0.5}), ElementsAre());
  EXPECT_THAT(named_in(700, {0.1, 0.2, 0.1}), ElementsAre(1, 1));
}

TEST(Wording, NeverRoundsUpPastAUnit) {
  EXPECT_EQ(duration_text(0.0009996), "1 ms");
  EXPECT_EQ(duration_text(119.7), "2 min 00 s");
  EXPECT_EQ(duration_text(3599.6), "1 h 00 min");
  EXPECT_EQ(quantity_text(999.6), "1k");
  EXPECT_EQ(quantity_text(-12345), "-12.3k");
}

}  // namespace
}  // namespace limber::test
