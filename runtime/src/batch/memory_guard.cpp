#include "batch/memory_guard.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/metrics/internal/memory.hpp"

namespace limber {
namespace {

// Two files, because a rank may fail at the very moment that rank 0 notes a trial.
constexpr const char* kTrialsFile = "memory-trials.json";
constexpr const char* kCapsFile = "memory-cap.json";

struct Trial {
  std::uint64_t generation = 0;  // of the launch that is in the middle of it; else 0
  std::string loader;
  std::int64_t local_bsz = 0;
  int deaths = 0;
  std::string boot_id;
  std::int64_t oom_kills = 0;  // the kernel's count beforehand
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Trial, generation, loader, local_bsz, deaths,
                                                boot_id, oom_kills)

struct Trials {
  std::map<std::string, std::int64_t> completed;
  Trial latest;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Trials, completed, latest)

struct Caps {
  std::map<std::string, std::int64_t> caps;
  std::uint64_t explained_generation = 0;  // the last launch known to have ended by an exception
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Caps, caps, explained_generation)

std::string boot_id() {
  return read_small_file("/proc/sys/kernel/random/boot_id").value_or("");
}

std::int64_t oom_kills() {
  constexpr std::string_view kField = "\noom_kill ";
  const std::string counters = read_small_file("/proc/vmstat").value_or("");
  const std::size_t at = counters.find(kField);
  return at == std::string::npos ? 0 : std::stoll(counters.substr(at + kField.size()));
}

}  // namespace

struct MemoryGuard::Impl {
  // The guard is a precaution: trouble with its files must not end the job.
  template <class Notes>
  void read(const char* name, Notes& notes) const {
    try {
      if (const auto text = read_small_file(directory / name)) {
        notes = nlohmann::json::parse(*text).get<Notes>();
      }
    } catch (const std::exception& error) {
      log.warn("ignoring {}: {}", (directory / name).string(), error.what());
    }
  }

  void write(const char* name, const nlohmann::json& notes) const {
    try {
      replace_file(directory / name, notes.dump(1), {.durable = false});
    } catch (const Error& error) {
      log.warn("{}", error.what());
    }
  }

  void read_both() {
    read(kTrialsFile, trials);
    read(kCapsFile, learnt);
  }

  void judge_last_launch() {
    Trial& trial = trials.latest;
    const std::uint64_t ended_in_it = std::exchange(trial.generation, 0);
    if (ended_in_it == 0) return;
    if (ended_in_it != learnt.explained_generation) {
      ++trial.deaths;
      if (trial.boot_id == boot_id() && oom_kills() > trial.oom_kills) {
        lower_cap(trial.loader, trial.local_bsz, "was killed by the kernel for lack of memory");
      } else if (trial.deaths >= 2) {
        lower_cap(trial.loader, trial.local_bsz, "died twice in its first step");
      }
    }
    write(kTrialsFile, trials);
  }

  void lower_cap(const std::string& name, std::int64_t too_large, std::string_view cause) {
    const std::int64_t completed = trials.completed[name];
    const std::int64_t cap =
        std::max({std::int64_t{1}, too_large / 2, completed < too_large ? completed : 0});
    learnt.caps[name] = cap;
    write(kCapsFile, learnt);
    log.warn(
        "the job {} at a local batch of {}, so loader \"{}\" now accumulates micro-batches of at "
        "most {}; delete {} to lift that",
        cause, too_large, name, cap, (directory / kCapsFile).string());
  }

  std::filesystem::path directory;
  bool keeps_trials;
  std::uint64_t generation;
  Logger log;
  Trials trials;
  Caps learnt;
  std::string loader;          // of the step in progress
  std::int64_t local_bsz = 0;  // 0 between steps
};

MemoryGuard::MemoryGuard(const std::filesystem::path& job_directory, int rank,
                         std::uint64_t generation, Logger log)
    : impl_(std::make_unique<Impl>(
          Impl{job_directory, rank == 0 && !job_directory.empty(), generation, std::move(log)})) {
  if (!impl_->keeps_trials) return;
  impl_->read_both();
  impl_->judge_last_launch();
}

MemoryGuard::~MemoryGuard() = default;

std::optional<std::int64_t> MemoryGuard::cap(const std::string& loader) const {
  const auto found = impl_->learnt.caps.find(loader);
  if (found == impl_->learnt.caps.end() || found->second < 1) return std::nullopt;
  return found->second;
}

bool MemoryGuard::begin_step(const std::string& loader, std::int64_t local_bsz) {
  impl_->loader = loader;
  impl_->local_bsz = local_bsz;
  if (!impl_->keeps_trials || local_bsz <= impl_->trials.completed[loader]) return false;
  Trial& trial = impl_->trials.latest;
  const bool again = trial.loader == loader && trial.local_bsz == local_bsz;
  trial = {impl_->generation, loader, local_bsz, again ? trial.deaths : 0, boot_id(), oom_kills()};
  impl_->write(kTrialsFile, impl_->trials);
  return true;
}

void MemoryGuard::complete_step() {
  if (impl_->trials.latest.generation != 0)
    impl_->trials.completed[impl_->loader] = impl_->local_bsz;
  abandon_step();
}

void MemoryGuard::abandon_step() {
  impl_->local_bsz = 0;
  if (impl_->trials.latest.generation == 0) return;
  impl_->trials.latest = {};
  impl_->write(kTrialsFile, impl_->trials);
}

bool MemoryGuard::note_failure(const std::exception& error) {
  if (impl_->directory.empty() || impl_->local_bsz == 0) return false;
  impl_->read_both();
  impl_->learnt.explained_generation = impl_->generation;
  if (reports_out_of_memory(error) && impl_->local_bsz > 1) {
    impl_->lower_cap(impl_->loader, impl_->local_bsz, "ran out of memory");
    return true;
  }
  impl_->write(kCapsFile, impl_->learnt);
  return false;
}

}  // namespace limber
