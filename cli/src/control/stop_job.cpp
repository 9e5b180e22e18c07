#include "stop_job.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "limber/base/error.hpp"

namespace limber::cli {
namespace {

using Holder = LeaseView::Holder;

constexpr Seconds kShortestPause{0.005};
constexpr Seconds kLongestPause{0.1};

// A frozen holder is told too, in case it wakes.
void tell(const LeaseWatch& watch, const LeaseView& lease) {
  const bool listens = lease.holder == Holder::kExists || lease.members_remain;
  if (listens && !lease.told_to_stop) watch.order_stop(lease.generation);
}

}  // namespace

JobStatus stop_job(JobWatch& watch, JobStatus status, Seconds timeout) {
  const auto began = Clock::now();
  const LeaseView launcher = watch.launcher().look();
  const bool supervised = is_alive(launcher);
  const std::optional<std::uint64_t> origin = status.lease.origin;
  if (!(supervised ? launcher.origin : origin)) {
    throw Error(
        fmt::format("{} is of a Limber that is too old for `limber stop`; send it SIGTERM instead",
                    supervised ? "the job's `limber run`" : "the trainer"));
  }
  // The launcher comes first, or it might restart ranks that have stopped.
  tell(watch.launcher(), launcher);
  while (true) {
    // Whatever its `limber run` starts is the same job, as is a group that follows without a
    // restart.
    const LeaseView now = supervised ? watch.launcher().look() : launcher;
    const bool same_launcher = supervised && now.generation == launcher.generation;
    if (status.lease.origin == origin || (same_launcher && is_alive(now))) {
      tell(watch.job(), status.lease);
    } else if (status.state == JobStatus::State::kRunning && !same_launcher) {
      throw Error("the job has ended, but another launch has begun since; that one was left alone");
    }
    if (status.state != JobStatus::State::kRunning) return status;
    if (Clock::now() - began > timeout) {
      throw Error(fmt::format("the job has not stopped within {} s; it still will when it can",
                              timeout.count()));
    }
    std::this_thread::sleep_for(
        std::clamp<Seconds>((Clock::now() - began) / 50, kShortestPause, kLongestPause));
    std::optional<JobStatus> latest = watch.look();
    if (!latest) throw Error("the job's directory was moved or deleted");
    status = std::move(*latest);
  }
}

}  // namespace limber::cli
