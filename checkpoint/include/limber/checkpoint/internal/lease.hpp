#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "limber/base/error.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"

namespace limber {

/// A later launch has taken the job directory over.
class LeaseLost : public Error {
 public:
  using Error::Error;
};

/// How a holder talks with a LeaseWatch. The lease's thread calls both, at each renewal.
struct LeaseHooks {
  std::function<std::string()> status = [] { return std::string(); };  ///< One short line.
  std::function<void()> on_stop_order = [] {};
};

/// One launch's right to a job directory, renewed by a thread of its own. Every launch has a
/// higher generation than all before it.
class Lease {
 public:
  /// For rank 0; creates the directory. Returns at once if the last launch is gone. Throws a
  /// UsageError if it is alive, and waits up to `timeout` if it is frozen or its survivors are
  /// still saving. Throws an Error when `cancelled` turns true.
  static Lease acquire(const std::filesystem::path& job_directory, Seconds timeout,
                       const Logger& logger, const std::function<bool()>& cancelled = {},
                       const LeaseHooks& hooks = {});

  /// Follows `generation` at once, whoever holds it, with these GenerationNotes in place. Nothing
  /// if another has been quicker. It is the same launch, so an order to stop still holds.
  static std::optional<Lease> succeed(const std::filesystem::path& job_directory,
                                      std::uint64_t generation,
                                      const std::map<std::string, std::string>& notes = {},
                                      const LeaseHooks& hooks = {});

  /// For the other ranks. Throws LeaseLost if a later generation exists.
  static Lease join(const std::filesystem::path& job_directory, std::uint64_t generation);

  /// The generation whose rank 0 holds the directory, even frozen. Nothing if none does.
  /// Where its lock cannot be seen, only a pulse counts, which is awaited for up to a second.
  static std::optional<std::uint64_t> held_generation(const std::filesystem::path& job_directory);

  /// Whether it is held by a process that is not frozen. May watch it for half a second.
  static bool is_renewed(const std::filesystem::path& job_directory);

  Lease(Lease&& other) noexcept;
  Lease& operator=(Lease&& other) noexcept;
  ~Lease();

  [[nodiscard]] std::uint64_t generation() const;

  /// Whether a later launch has been seen. An atomic read.
  [[nodiscard]] bool lost() const;
  /// Looks at the directory now, and throws LeaseLost if a later launch has it.
  void require_held() const;

  /// Looks at the directory now.
  [[nodiscard]] bool told_to_stop() const;

  /// The lease follows a directory that is moved.
  [[nodiscard]] const JobDirectory& directory() const;
  /// Whether the directory was moved or gone when it was last looked for. An atomic read.
  [[nodiscard]] bool misplaced() const;

 private:
  class Keeper;
  explicit Lease(std::unique_ptr<Keeper> keeper);

  static std::optional<Lease> claim(const std::filesystem::path& job_directory,
                                    std::uint64_t previous, bool same_launch,
                                    const std::map<std::string, std::string>& notes,
                                    const LeaseHooks& hooks);

  std::unique_ptr<Keeper> keeper_;
};

}  // namespace limber
