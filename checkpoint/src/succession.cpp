#include "succession.hpp"

#include <algorithm>
#include <thread>

#include "claim.hpp"
#include "gate.hpp"
#include "lease_pulse.hpp"
#include "limber/base/error.hpp"
#include "presence.hpp"

namespace limber::checkpoint {
namespace {

/// How long a launch must have been watched, without a sign of life, before it is succeeded.
Seconds required_wait(const Path& job_directory, std::uint64_t generation, const LeasePulse& pulse,
                      PresenceWatch& members, Seconds timeout) {
  const Path folder = generation_folder(job_directory, generation);
  if (!pulse.released() && claim_state(folder) != FileLock::State::kFree) return timeout;

  const Seconds brief = std::min(timeout, kBriefSilence);
  if (members.anyone(FileLock::probe(folder / kMembersFile, FileLock::Mode::kExclusive))
          .value_or(true)) {
    const Path rescued = rescued_step_file(job_directory, generation);
    return FileSystem::real().exists(rescued) ? brief : timeout;
  }
  return pulse.released() || pulse.shares_locks() ? Seconds(0) : brief;
}

}  // namespace

void await_end_of(const Path& job_directory, std::uint64_t generation, Seconds timeout,
                  const Logger& logger, const std::function<bool()>& cancelled) {
  const Path folder = generation_folder(job_directory, generation);
  LeasePulse last_pulse = LeasePulse::read(folder);
  PresenceWatch members(folder);
  int beats = 0;
  const auto start = Clock::now();
  bool announced = false;
  while (true) {
    const LeasePulse pulse = LeasePulse::read(folder);
    const Seconds wait = required_wait(job_directory, generation, pulse, members, timeout);
    if (wait == Seconds(0)) return;
    if (pulse.beats_after(last_pulse)) ++beats;
    last_pulse = pulse;
    // One beat may be the last of a holder that is being killed.
    if (beats >= 2 && !FileSystem::real().exists(rescue_folder(job_directory, generation))) {
      throw UsageError(
          fmt::format("{} is in use by a running job ({}); stop that job or choose "
                      "another directory",
                      job_directory.string(), pulse.holder()));
    }
    const Seconds waited = Clock::now() - start;
    // However short the timeout, a live holder gets the time to beat.
    if (waited >= std::max<Seconds>(wait, kTimeToBeat)) {
      logger.warn("taking {} over from generation {} ({}), which has not ended after {:.1f} s",
                  job_directory.string(), generation, pulse.holder(), waited.count());
      return;
    }
    if (waited > kBriefSilence && !std::exchange(announced, true)) {
      logger.info("waiting up to {} s for the last launch in {} to end", timeout.count(),
                  job_directory.string());
    }
    if (cancelled && cancelled()) {
      throw Error(fmt::format("stopped while waiting for {}", job_directory.string()));
    }
    std::this_thread::sleep_for(kPollInterval);
  }
}

void retire_earlier_generations(const Path& job_directory, std::uint64_t generation) {
  FileSystem& files = FileSystem::real();
  const Path retired = generation_folder(job_directory, generation) / kRetiredFolder;
  files.create_directory(retired);
  for (const std::uint64_t earlier : list_generations(files, job_directory)) {
    if (earlier >= generation) continue;
    const Path folder = generation_folder(job_directory, earlier);
    close_gates_of(folder);
    try {
      std::ignore = files.rename(folder, retired / unique_name("generation"));
    } catch (const Error&) {
      if (files.exists(folder)) throw;
    }
  }
}

}  // namespace limber::checkpoint
