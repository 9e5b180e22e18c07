#include "timeline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "limber/base/error.hpp"
#include "limber/metrics/internal/wording.hpp"

namespace limber::cli {
namespace {

using Cause = Timeline::Cause;
using Kind = TimeShare::Kind;
using Launch = Timeline::Launch;

/// One group's last point may come a moment after the next has begun.
constexpr double kOverlapSeconds = 1;
/// Beyond this, it is the clocks of two machines that differ.
constexpr double kLongestResizeSeconds = 600;

double sum_of(const PerActivity<double>& seconds) {
  return std::accumulate(seconds.begin(), seconds.end(), 0.0);
}

Cause cause_of(const LaunchHistory& launch, const Launch& earlier) {
  if (launch.live) return Cause::kResize;
  // Giving a finished job more to do is no restart.
  const bool rerun =
      earlier.exit_code() == exit_code::kFinished && launch.step >= earlier.last_step();
  return rerun ? Cause::kRerun : Cause::kRestart;
}

// The wall clock may have been set in between, so it serves only across machines or reboots.
std::optional<double> wait_before(const LaunchHistory& launch, Launch& earlier) {
  LaunchHistory& before = earlier.history;
  if (!launch.boot_id.empty() && launch.boot_id == before.boot_id &&
      launch.steady_time >= before.steady_time) {
    const double apart = launch.steady_time - before.steady_time;
    // A frozen launch may wake and write after it has been taken over.
    std::erase_if(before.points, [&](const Point& point) {
      return seconds_into_launch(point) > apart + kOverlapSeconds;
    });
    return std::max(0.0, apart - sum_of(earlier.spent()));
  }
  const double wait =
      launch.time - (before.points.empty() ? before.time : before.points.back().time);
  if (wait < -kOverlapSeconds || (launch.live && wait > kLongestResizeSeconds)) return std::nullopt;
  return std::max(0.0, wait);
}

// Up to its lasting step, interpolated between points.
PerActivity<double> lasting_seconds(const Launch& launch) {
  Point before{.step = launch.history.step};
  for (const Point& point : launch.history.points) {
    if (point.step > launch.lasting_step) {
      const auto from = static_cast<double>(before.step);
      const double reach = static_cast<double>(launch.lasting_step) - from;
      const double span = static_cast<double>(point.step) - from;
      for (std::size_t i = 0; reach > 0 && i < before.seconds.size(); ++i) {
        before.seconds[i] += reach / span * (point.seconds[i] - before.seconds[i]);
      }
      break;
    }
    before.step = point.step;
    before.seconds = point.seconds;
  }
  before.seconds.of(Activity::kStartUp) = launch.spent().of(Activity::kStartUp);
  return before.seconds;
}

// Rounds down, and gives the tenths that are left to those who have lost most.
void round_percents(std::vector<TimeShare>& shares, double total) {
  if (!(total > 0 && std::isfinite(total))) return;
  std::vector<std::pair<double, TimeShare*>> remainders;
  double left = 1000;
  for (TimeShare& share : shares) {
    const double tenths = 1000 * (share.seconds / total);
    share.percent = std::floor(tenths) / 10;
    left -= std::floor(tenths);
    remainders.emplace_back(tenths - std::floor(tenths), &share);
  }
  std::ranges::sort(remainders, std::greater());
  for (const auto& [remainder, share] : remainders) {
    if (left-- > 0) share->percent += 0.1;
  }
}

}  // namespace

std::int64_t Timeline::Launch::last_step() const {
  return history.points.empty() ? history.step : history.points.back().step;
}

std::optional<int> Timeline::Launch::exit_code() const {
  return history.points.empty() ? std::nullopt : history.points.back().exit_code;
}

PerActivity<double> Timeline::Launch::spent() const {
  return history.points.empty() ? PerActivity<double>{} : history.points.back().seconds;
}

std::int64_t Timeline::count(Cause cause) const {
  return std::ranges::count(launches, cause, &Launch::cause);
}

double seconds_into_launch(const Point& point) {
  return sum_of(point.seconds);
}

Timeline make_timeline(std::vector<LaunchHistory> history, std::vector<std::string>& notes) {
  Timeline timeline;
  std::int64_t unknown_waits = 0;
  for (LaunchHistory& each : history) {
    Launch launch{.history = std::move(each)};
    if (!timeline.launches.empty()) {
      Launch& earlier = timeline.launches.back();
      launch.cause = cause_of(launch.history, earlier);
      if (launch.cause != Cause::kRerun) launch.wait = wait_before(launch.history, earlier);
      if (launch.cause != Cause::kRerun && !launch.wait) ++unknown_waits;
    }
    timeline.launches.push_back(std::move(launch));
  }
  for (Launch& launch : timeline.launches) {
    launch.start = timeline.running_seconds;
    timeline.running_seconds += sum_of(launch.spent());
    timeline.waiting_seconds += launch.wait.value_or(0);
  }
  std::int64_t lasting = std::numeric_limits<std::int64_t>::max();
  Cause undone_by = Cause::kRestart;
  for (auto launch = timeline.launches.rbegin(); launch != timeline.launches.rend(); ++launch) {
    launch->lasting_step = lasting;
    launch->undone_by = undone_by;
    const std::int64_t kept = std::max(lasting, launch->history.step);
    if (launch->last_step() > kept) timeline.undone_steps += launch->last_step() - kept;
    if (launch->history.step < lasting) undone_by = launch->cause;
    lasting = std::min(lasting, launch->history.step);
  }
  if (unknown_waits > 0) {
    notes.push_back(
        fmt::format("A clock was set, or the machines' clocks differ, so the totals leave out {} "
                    "between launches.",
                    count_text(unknown_waits, "wait")));
  }
  return timeline;
}

std::vector<TimeShare> account_for_time(const Timeline& timeline, bool more_replicas_pay) {
  PerActivity<double> kept{};
  double waiting = 0;
  double starting_again = 0;
  double redone = 0;
  double resizing = 0;
  for (const Launch& launch : timeline.launches) {
    const PerActivity<double> all = launch.spent();
    PerActivity<double> lasting = lasting_seconds(launch);
    for (std::size_t i = 0; i < all.size(); ++i) {
      (launch.undone_by == Cause::kResize ? resizing : redone) += all[i] - lasting[i];
    }
    if (const bool live = launch.cause == Cause::kResize; live || launch.cause == Cause::kRestart) {
      (live ? resizing : waiting) += launch.wait.value_or(0);
      (live ? resizing : starting_again) += std::exchange(lasting.of(Activity::kStartUp), 0);
    }
    for (std::size_t i = 0; i < all.size(); ++i) kept[i] += lasting[i];
  }
  std::vector<TimeShare> shares{
      {"computing micro-batches",
       more_replicas_pay ? "more replicas or faster kernels would help most"
                         : "faster kernels would help most",
       Kind::kStep, kept.of(Activity::kCompute)},
      {"waiting for data", "raise the loader's prefetch_threads, or make its fetch cheaper",
       Kind::kStep, kept.of(Activity::kData)},
      {"reducing gradients",
       "a larger batch or fewer replicas would help, unless it is a wait for a slower rank",
       Kind::kStep, kept.of(Activity::kSync)},
      {"updating weights", "a larger batch would need fewer updates", Kind::kStep,
       kept.of(Activity::kUpdate)},
      {"evaluating", "evaluate less often, or on fewer samples", Kind::kBetweenSteps,
       kept.of(Activity::kEvaluation)},
      {"checkpointing", "save less often", Kind::kBetweenSteps, kept.of(Activity::kCheckpoint)},
      {"starting up", "the job is short, or slow to load its data", Kind::kBetweenSteps,
       kept.of(Activity::kStartUp)},
      {"other code between steps", "mark it with job.scope and take a trace", Kind::kBetweenSteps,
       kept.of(Activity::kOther)},
      {"waiting for restarts", "the job was paused or in a queue", Kind::kRestart, waiting},
      {"starting again after restarts", "load less before the first step, or restart less often",
       Kind::kRestart, starting_again},
      {"work lost to restarts", "checkpoint more often", Kind::kRestart, redone},
      {"resizing", "load less before the first step, or resize less often", Kind::kResize,
       resizing},
  };
  round_percents(shares, timeline.total_seconds());
  return shares;
}

}  // namespace limber::cli
