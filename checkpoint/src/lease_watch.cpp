#include "limber/checkpoint/internal/lease_watch.hpp"

#include <algorithm>
#include <thread>

#include "claim.hpp"
#include "lease_pulse.hpp"
#include "limber/base/error.hpp"
#include "presence.hpp"
#include "stop_order.hpp"

namespace limber {
namespace {

using checkpoint::kPollInterval;
using checkpoint::LeasePulse;
using checkpoint::Path;
using Holder = LeaseView::Holder;

/// Clocks that differ by less than this agree.
constexpr Seconds kClockTolerance{1};

Seconds wall_age(const LeasePulse& pulse) {
  return std::chrono::system_clock::now() - pulse.written();
}

/// Any one clock may be wrong, but hardly so that an old pulse looks fresh, or two ages agree.
std::optional<Seconds> certain_age(const LeasePulse& pulse) {
  const std::optional<Seconds> steady = pulse.steady_age();
  const auto near = [](Seconds age, Seconds other) { return abs(age - other) < kClockTolerance; };
  if (steady && (near(*steady, {}) || near(*steady, wall_age(pulse)))) return steady;
  return near(wall_age(pulse), {}) ? std::optional(wall_age(pulse)) : std::nullopt;
}

FileLock::State members_lock(const Path& folder) {
  const auto probe = [&] {
    return FileLock::probe(folder / checkpoint::kMembersFile, FileLock::Mode::kExclusive);
  };
  if (const FileLock::State state = probe(); state != FileLock::State::kHeld) return state;
  std::this_thread::sleep_for(kPollInterval);  // It may have been another watcher's probe.
  return probe();
}

}  // namespace

/// What one generation has shown so far.
struct LeaseWatch::Vigil {
  void note(const LeasePulse& latest, bool locked) {
    if (latest.beats_after(pulse) && !pulse.missing()) {
      has_beaten = true;
      lock_is_hidden = lock_is_hidden || !was_locked;
      since = Clock::now();
    }
    if (!latest.missing()) pulse = latest;
    was_locked = locked;
  }

  std::uint64_t generation = 0;
  checkpoint::PresenceWatch members;
  LeasePulse pulse;
  Clock::time_point since = Clock::now();  // the last beat, or else the first glance
  bool was_locked = false;
  bool has_beaten = false;
  bool lock_is_hidden = false;  // the holder has beaten after its lock seemed free
};

LeaseWatch::LeaseWatch(Path job_directory) : directory_(std::move(job_directory)) {}

LeaseWatch::~LeaseWatch() = default;

LeaseView LeaseWatch::look() {
  const auto latest = [&] { return checkpoint::latest_generation(FileSystem::real(), directory_); };
  while (true) {
    const std::uint64_t generation = latest();
    const std::optional<LeaseView> view = glance(generation);
    // A successor moves the folder away, which looks like a death.
    if (view && latest() == generation) return *view;
    std::this_thread::sleep_for(kPollInterval);
  }
}

// Nothing while there is doubt.
std::optional<LeaseView> LeaseWatch::glance(std::uint64_t generation) {
  const Path folder = checkpoint::generation_folder(directory_, generation);
  if (!vigil_ || vigil_->generation != generation) {
    vigil_ = std::make_unique<Vigil>(
        Vigil{.generation = generation, .members = checkpoint::PresenceWatch(folder)});
  }
  // The lock comes first, since a holder that ends in good order gives it up last.
  const FileLock::State lock = checkpoint::claim_state(folder);
  vigil_->note(LeasePulse::read(folder), lock == FileLock::State::kHeld);
  const LeasePulse& pulse = vigil_->pulse;
  const Seconds watched = Clock::now() - vigil_->since;
  const std::optional<Seconds> age = vigil_->has_beaten ? watched : certain_age(pulse);
  const Seconds likely_age =
      pulse.missing() ? watched : pulse.steady_age().value_or(wall_age(pulse));

  LeaseView view{.generation = generation,
                 .origin = pulse.origin(),
                 .status = pulse.status(),
                 .last_heard = pulse.written(),
                 .silence = std::max(watched, age.value_or(likely_age)),
                 .told_to_stop = checkpoint::has_stop_order(folder)};
  const bool free = lock == FileLock::State::kFree;
  if (pulse.released()) {
    view.holder = Holder::kReleased;
  } else if (free && pulse.shares_locks()) {
    view.holder = Holder::kGone;
  } else if (age && (lock == FileLock::State::kHeld || vigil_->lock_is_hidden)) {
    view.holder = Holder::kExists;
  } else if (watched >= checkpoint::kTimeToBeat) {
    view.holder = free ? Holder::kGone : Holder::kExists;
  } else {
    return std::nullopt;
  }
  if (view.holder == Holder::kExists) return view;
  const std::optional<bool> members_remain = vigil_->members.anyone(members_lock(folder));
  if (!members_remain) return std::nullopt;
  view.members_remain = *members_remain;
  return view;
}

void LeaseWatch::order_stop(std::uint64_t generation) const {
  checkpoint::give_stop_order(checkpoint::generation_folder(directory_, generation));
}

std::optional<std::uint64_t> generation_told_to_stop(const Path& job_directory) {
  try {
    const std::uint64_t latest = checkpoint::latest_generation(FileSystem::real(), job_directory);
    const Path folder = checkpoint::generation_folder(job_directory, latest);
    return checkpoint::has_stop_order(folder) ? std::optional(latest) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace limber
