#include "limber/checkpoint/internal/lease.hpp"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "claim.hpp"
#include "gate.hpp"
#include "layout.hpp"
#include "lease_pulse.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/checkpoint/internal/disk_space.hpp"
#include "presence.hpp"
#include "read_retry.hpp"
#include "stop_order.hpp"
#include "succession.hpp"

namespace limber {
namespace {

using checkpoint::kBriefSilence;
using checkpoint::kMembersFile;
using checkpoint::kPollInterval;
using checkpoint::kRenewalInterval;
using checkpoint::kRetiredFolder;
using checkpoint::kTimeToBeat;
using checkpoint::LeasePulse;
using checkpoint::Path;

/// Members are many, so they spare a shared file system. Two of these fit in a brief silence.
constexpr auto kMemberInterval = 3 * kRenewalInterval;

/// Tells apart two launches that have one generation, because the directory was deleted between.
constexpr const char* kIdentityFile = "identity";

std::optional<std::string> read_identity(const Path& folder) {
  return checkpoint::retry_read([&] { return read_small_file(folder / kIdentityFile); });
}

}  // namespace

class Lease::Keeper {
 public:
  enum class Role { kHolder, kMember };

  Keeper(const Path& job_directory, std::uint64_t generation, FileLock lock, Role role,
         std::uint64_t origin = 0, LeaseHooks hooks = {})
      : directory_(job_directory),
        folder_(checkpoint::generation_folder(job_directory, generation)),
        generation_(generation),
        identity_(read_identity(folder_)),
        lock_(std::move(lock)),
        role_(role),
        origin_(origin),
        hooks_(std::move(hooks)) {
    if (role == Role::kMember) {
      presence_.emplace(folder_, lock_);
    } else {
      // What a killed launch left may be large, so neither the start nor the pulse waits for this.
      sweeper_ = std::jthread([this] { FileSystem::real().discard(folder_ / kRetiredFolder); });
    }
    thread_ = std::thread([this] { keep(); });
  }

  ~Keeper() {
    {
      const std::lock_guard lock(mutex_);
      ending_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  [[nodiscard]] bool lost() const { return lost_.load(std::memory_order_relaxed); }
  [[nodiscard]] const JobDirectory& directory() const { return directory_; }
  [[nodiscard]] bool misplaced() const { return misplaced_.load(std::memory_order_relaxed); }

  void require_held() const {
    checkpoint::require_current(FileSystem::real(), directory_.locate(), generation_);
    if (!replaced()) return;
    throw LeaseLost(fmt::format("{} was deleted, and a later launch has taken its place",
                                directory_.given_path().string()));
  }

 private:
  [[nodiscard]] bool replaced() const {
    const auto identity = read_identity(folder_);
    return identity && identity_ && identity != identity_;
  }

  void keep() {
    const auto interval = role_ == Role::kHolder ? kRenewalInterval : kMemberInterval;
    std::unique_lock lock(mutex_);
    for (std::uint64_t beat = 1; !wake_.wait_for(lock, interval, [this] { return ending_; });
         ++beat) {
      renew(std::to_string(beat));
    }
    renew(LeasePulse::kReleased);
  }

  void renew(std::string_view beat) {
    if (presence_) {
      // A holder that beats watches the directory for all, and nobody asks after its members.
      const LeasePulse earlier = std::exchange(holder_pulse_, LeasePulse::read(folder_));
      if (holder_pulse_.beats_after(earlier)) return;
      presence_->beat();
    }
    try {
      misplaced_ = !directory_.in_place();
      const Path directory = directory_.locate();
      const auto generations = checkpoint::list_generations(FileSystem::real(), directory);
      if ((!generations.empty() && std::ranges::max(generations) > generation_) || replaced()) {
        lost_ = true;
      } else if (role_ == Role::kHolder) {
        const Path folder = checkpoint::generation_folder(directory, generation_);
        if (checkpoint::has_stop_order(folder)) hooks_.on_stop_order();
        LeasePulse::write(folder, lock_, beat, origin_, hooks_.status());
      }
    } catch (const Error&) {
      return;  // The disk may recover by the next renewal; if not, the next save reports it.
    }
  }

  const JobDirectory directory_;
  const Path folder_;  // by the given path, where a later launch would replace it
  const std::uint64_t generation_;
  const std::optional<std::string> identity_;
  const FileLock lock_;
  const Role role_;
  const std::uint64_t origin_;
  const LeaseHooks hooks_;
  std::optional<checkpoint::Presence> presence_;
  LeasePulse holder_pulse_;
  std::atomic<bool> lost_ = false;
  std::atomic<bool> misplaced_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool ending_ = false;
  std::jthread sweeper_;
  std::thread thread_;
};

Lease Lease::acquire(const Path& job_directory, Seconds timeout, const Logger& logger,
                     const std::function<bool()>& cancelled, const LeaseHooks& hooks) {
  require(timeout > Seconds(0), "the lease's timeout", timeout.count(), "be positive");
  FileSystem& files = FileSystem::real();
  const Path directory = std::filesystem::absolute(job_directory);
  files.create_directories(directory);
  // A round is lost only to a rival that has just started, and whom the next round finds alive.
  constexpr int kMaxRounds = 100;
  for (int round = 0; round < kMaxRounds; ++round) {
    const std::uint64_t previous = checkpoint::latest_generation(files, directory);
    checkpoint::await_end_of(directory, previous, timeout, logger, cancelled);
    make_room_to_start(directory, logger);
    files.create_directory(checkpoint::lease_folder(directory));
    if (auto lease = claim(directory, previous, /*same_launch=*/false, {}, hooks))
      return std::move(*lease);
  }
  throw Error(fmt::format("cannot lease {}: other launches keep taking it", directory.string()));
}

std::optional<Lease> Lease::succeed(const Path& job_directory, std::uint64_t generation,
                                    const std::map<std::string, std::string>& notes,
                                    const LeaseHooks& hooks) {
  return claim(job_directory, generation, /*same_launch=*/true, notes, hooks);
}

std::optional<Lease> Lease::claim(const Path& job_directory, std::uint64_t previous,
                                  bool same_launch, const std::map<std::string, std::string>& notes,
                                  const LeaseHooks& hooks) {
  const std::uint64_t next = previous + 1;
  const Path before = checkpoint::generation_folder(job_directory, previous);
  const std::uint64_t origin =
      same_launch ? LeasePulse::read(before).origin().value_or(next) : next;
  const auto furnish = [&](const Path& folder, const FileLock& lock) {
    FileSystem::real().create_directory(checkpoint::gate_in(folder));
    LeasePulse::write(folder, lock, "0", origin, hooks.status());
    checkpoint::create_stop_order(folder, same_launch && checkpoint::has_stop_order(before));
    replace_file(folder / kIdentityFile, checkpoint::unique_name("launch"), {.durable = false});
    for (const auto& [name, text] : notes) {
      replace_file(folder / name, text, {.durable = false, .owner_only = true});
    }
  };
  auto lock = checkpoint::try_claim(checkpoint::generation_folder(job_directory, next), furnish);
  // The name is also free if it was used and retired while this process was frozen.
  if (!lock || checkpoint::latest_generation(FileSystem::real(), job_directory) != next) {
    return std::nullopt;
  }
  checkpoint::retire_earlier_generations(job_directory, next);
  return Lease(std::make_unique<Keeper>(job_directory, next, std::move(*lock),
                                        Keeper::Role::kHolder, origin, hooks));
}

Lease Lease::join(const Path& job_directory, std::uint64_t generation) {
  const Path directory = std::filesystem::absolute(job_directory);
  const Path members = checkpoint::generation_folder(directory, generation) / kMembersFile;
  // A would-be successor's probe holds the lock for an instant.
  const auto deadline = deadline_after(Seconds(60));
  while (true) {
    checkpoint::require_current(FileSystem::real(), directory, generation);
    if (!FileSystem::real().exists(checkpoint::lease_folder(directory))) {
      throw UsageError(
          fmt::format("{} is not the directory that rank 0 uses; every rank must see "
                      "the same one",
                      directory.string()));
    }
    if (FileSystem::real().exists(members.parent_path())) {
      if (auto lock = FileLock::try_lock(members, FileLock::Mode::kShared)) {
        return Lease(std::make_unique<Keeper>(directory, generation, std::move(*lock),
                                              Keeper::Role::kMember));
      }
    }
    if (Clock::now() > deadline) {
      throw Error(fmt::format("cannot join generation {} in {}", generation, directory.string()));
    }
    std::this_thread::sleep_for(kPollInterval);
  }
}

std::optional<std::uint64_t> Lease::held_generation(const Path& job_directory) {
  const std::uint64_t generation = checkpoint::latest_generation(FileSystem::real(), job_directory);
  const Path folder = checkpoint::generation_folder(job_directory, generation);
  const LeasePulse first = LeasePulse::read(folder);
  if (first.released()) return std::nullopt;
  if (checkpoint::claim_state(folder) != FileLock::State::kFree) return generation;
  if (first.shares_locks()) return std::nullopt;
  for (const auto deadline = deadline_after(kBriefSilence); Clock::now() < deadline;) {
    std::this_thread::sleep_for(5 * kPollInterval);
    const LeasePulse pulse = LeasePulse::read(folder);
    if (pulse.beats_after(first)) return generation;
    if (pulse.released()) break;
  }
  const bool succeeded =
      checkpoint::latest_generation(FileSystem::real(), job_directory) != generation;
  return succeeded ? held_generation(job_directory) : std::nullopt;
}

bool Lease::is_renewed(const Path& job_directory) {
  const std::optional<std::uint64_t> generation = held_generation(job_directory);
  if (!generation) return false;
  const Path folder = checkpoint::generation_folder(job_directory, *generation);
  const LeasePulse first = LeasePulse::read(folder);
  for (const auto deadline = deadline_after(kTimeToBeat); Clock::now() < deadline;) {
    if (held_generation(job_directory) != generation) return is_renewed(job_directory);
    if (LeasePulse::read(folder).beats_after(first)) return true;
    std::this_thread::sleep_for(kPollInterval);
  }
  return false;
}

Lease::Lease(std::unique_ptr<Keeper> keeper) : keeper_(std::move(keeper)) {}
Lease::Lease(Lease&& other) noexcept = default;
Lease& Lease::operator=(Lease&& other) noexcept = default;
Lease::~Lease() = default;

std::uint64_t Lease::generation() const {
  return keeper_->generation();
}

void Lease::require_held() const {
  keeper_->require_held();
}

bool Lease::told_to_stop() const {
  return checkpoint::has_stop_order(
      checkpoint::generation_folder(directory().given_path(), generation()));
}

const JobDirectory& Lease::directory() const {
  return keeper_->directory();
}

bool Lease::misplaced() const {
  return keeper_->misplaced();
}

bool Lease::lost() const {
  return keeper_->lost();
}

}  // namespace limber
