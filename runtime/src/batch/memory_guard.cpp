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

// Later loaders share one entry, or a loader for each shard would cost a trial and a save each.
constexpr std::size_t kLoadersTriedApart = 16;
constexpr const char* kOtherLoaders = "";

// Memory that runs out at a size which had been working may mean a batch of long samples, or a
// leak. Only a leak goes on doing so, however small the batch.
constexpr int kMaxRelapses = 3;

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

// The lowerings of one loader's cap that have yet to prove of use.
struct Remedy {
  std::string loader;
  std::int64_t cap_before = 0;  // 0 for none
  int relapses = 0;
  std::int64_t steps_lasted = 0;  // by the launch of the last relapse
  std::uint64_t generation = 0;   // of the last launch that ran out
  bool undone = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Remedy, loader, cap_before, relapses, steps_lasted,
                                                generation, undone)

struct Caps {
  std::map<std::string, std::int64_t> caps;
  std::uint64_t explained_generation = 0;  // the last launch known to have ended by an exception
  Remedy remedy;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Caps, caps, explained_generation, remedy)

struct Shortage {
  std::string loader;
  std::int64_t local_bsz = 0;
  std::uint64_t generation = 0;
  std::int64_t steps_lasted = 0;  // by the launch, if it had completed this size; else 0
};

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
        respond({trial.loader, trial.local_bsz, ended_in_it},
                "was killed by the kernel for lack of memory");
      } else if (trial.deaths >= 2) {
        respond({trial.loader, trial.local_bsz, ended_in_it}, "died twice in its first step");
      }
    }
    write(kTrialsFile, trials);
  }

  [[nodiscard]] std::string entry_for(const std::string& name) const {
    const bool apart =
        trials.completed.contains(name) || trials.completed.size() < kLoadersTriedApart;
    return apart ? name : kOtherLoaders;
  }

  [[nodiscard]] std::int64_t largest_completed(const std::string& name) const {
    const auto found = trials.completed.find(entry_for(name));
    return found == trials.completed.end() ? 0 : found->second;
  }

  // Several ranks may report one launch's shortage, which counts once.
  void respond(const Shortage& shortage, std::string_view cause) {
    Remedy& remedy = learnt.remedy;
    if (remedy.generation == shortage.generation && remedy.loader == shortage.loader) return;
    const bool helped = shortage.steps_lasted > 2 * remedy.steps_lasted;
    if (helped || remedy.undone || remedy.loader != shortage.loader)
      remedy = {.loader = shortage.loader, .cap_before = learnt.caps[shortage.loader]};
    remedy.generation = shortage.generation;
    if (shortage.steps_lasted > 0) {
      ++remedy.relapses;
      remedy.steps_lasted = shortage.steps_lasted;
    }
    remedy.undone = shortage.local_bsz == 1 || remedy.relapses >= kMaxRelapses;
    remedy.undone ? restore_cap(shortage, cause) : lower_cap(shortage, cause);
    write(kCapsFile, learnt);
  }

  void lower_cap(const Shortage& shortage, std::string_view cause) {
    const std::int64_t too_large = shortage.local_bsz;
    const std::int64_t completed = largest_completed(shortage.loader);
    const std::int64_t cap = std::max(too_large / 2, completed < too_large ? completed : 0);
    learnt.caps[shortage.loader] = cap;
    log.warn(
        "the job {} at a local batch of {}, so loader \"{}\" now accumulates micro-batches of at "
        "most {}; delete {} to lift that",
        cause, too_large, shortage.loader, cap, (directory / kCapsFile).string());
  }

  void restore_cap(const Shortage& shortage, std::string_view cause) {
    learnt.caps[shortage.loader] = learnt.remedy.cap_before;
    std::erase_if(learnt.caps, [](const auto& entry) { return entry.second < 1; });
    log.error(
        "the job {} even at a local batch of {}, so smaller micro-batches do not help, and the cap "
        "of loader \"{}\" is as it was before; look for a leak, or give each rank more memory",
        cause, shortage.local_bsz, shortage.loader);
  }

  std::filesystem::path directory;
  bool keeps_trials;
  std::uint64_t generation;
  Logger log;
  Trials trials;
  Caps learnt;
  std::string loader;               // of the step in progress
  std::int64_t local_bsz = 0;       // 0 unless its micro-batches are being computed
  std::int64_t last_completed = 0;  // that loader's local batch, so that most steps look nothing up
  std::int64_t steps = 0;           // of this launch
  std::map<std::string, std::int64_t> largest_in_launch;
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

bool MemoryGuard::is_untried(const std::string& loader, std::int64_t local_bsz) const {
  if (!impl_->keeps_trials || (local_bsz == impl_->last_completed && loader == impl_->loader)) {
    return false;
  }
  return local_bsz > impl_->largest_completed(loader);
}

void MemoryGuard::begin_step(const std::string& loader, std::int64_t local_bsz) {
  impl_->local_bsz = local_bsz;
  if (local_bsz == impl_->last_completed && loader == impl_->loader) return;
  impl_->loader = loader;
  impl_->last_completed = 0;
  if (!is_untried(loader, local_bsz)) return;
  Trial& trial = impl_->trials.latest;
  const bool again = trial.loader == loader && trial.local_bsz == local_bsz;
  trial = {impl_->generation, loader, local_bsz, again ? trial.deaths : 0, boot_id(), oom_kills()};
  impl_->write(kTrialsFile, impl_->trials);
}

void MemoryGuard::complete_micro_batches() {
  ++impl_->steps;
  if (std::exchange(impl_->last_completed, impl_->local_bsz) != impl_->local_bsz) {
    std::int64_t& largest = impl_->largest_in_launch[impl_->loader];
    largest = std::max(largest, impl_->local_bsz);
  }
  if (impl_->trials.latest.generation != 0)
    impl_->trials.completed[impl_->entry_for(impl_->loader)] = impl_->local_bsz;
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
  if (!reports_out_of_memory(error)) {
    impl_->write(kCapsFile, impl_->learnt);
    return false;
  }
  const bool had_worked = impl_->local_bsz <= impl_->largest_in_launch[impl_->loader];
  impl_->respond(
      {impl_->loader, impl_->local_bsz, impl_->generation, had_worked ? impl_->steps : 0},
      "ran out of memory");
  return !impl_->learnt.remedy.undone;
}

}  // namespace limber
