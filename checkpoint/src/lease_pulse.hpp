#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "layout.hpp"
#include "limber/base/internal/file_lock.hpp"
#include "limber/base/internal/time.hpp"

namespace limber::checkpoint {

inline constexpr auto kRenewalInterval = std::chrono::milliseconds(100);
inline constexpr auto kPollInterval = std::chrono::milliseconds(2);
/// However busy its machine, a live holder beats within this.
inline constexpr auto kTimeToBeat = 5 * kRenewalInterval;
/// Enough silence to believe other evidence that a process has ended.
inline constexpr Seconds kBriefSilence{1};
/// In a generation's folder. Every rank but the holder has a shared lock on it.
inline constexpr const char* kMembersFile = "members.lock";

/// The sign of life that a lease's holder keeps rewriting in its generation's folder.
class LeasePulse {
 public:
  /// The last beat of a holder that ends in good order.
  static constexpr std::string_view kReleased = "released";

  /// `origin` is the generation in which the holder's launch began, and `status` is one short line.
  static void write(const Path& folder, const FileLock& lock, std::string_view beat,
                    std::uint64_t origin, std::string_view status);
  /// A missing or damaged pulse is a silent one, since it must not block relaunches.
  static LeasePulse read(const Path& folder);

  [[nodiscard]] bool missing() const { return text_.empty(); }
  [[nodiscard]] bool released() const { return text_.starts_with(kReleased); }
  [[nodiscard]] bool beats_after(const LeasePulse& earlier) const;
  /// Such as "process 7 on node3".
  [[nodiscard]] std::string holder() const;
  /// Whether this process is sure to see the holder's locks, which some mounts keep to themselves.
  [[nodiscard]] bool shares_locks() const;

  /// When it was written, by the file system's clock.
  [[nodiscard]] std::chrono::system_clock::time_point written() const { return written_; }
  /// By the steady clock, if this process has the holder's.
  [[nodiscard]] std::optional<Seconds> steady_age() const;

  // The first release of Limber wrote neither.
  [[nodiscard]] std::optional<std::uint64_t> origin() const;
  [[nodiscard]] std::string status() const;

 private:
  enum Line { kBeat, kHolder, kBoot, kLockScope, kSteadyTime, kOrigin, kStatus };

  [[nodiscard]] std::string line(Line which) const;
  [[nodiscard]] bool from_another_host() const;

  std::string text_;
  Path folder_;
  std::chrono::system_clock::time_point written_;
};

}  // namespace limber::checkpoint
