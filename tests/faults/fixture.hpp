#pragma once

#include <gmock/gmock.h>

#include <csignal>
#include <optional>

#include "support/cluster.hpp"
#include "support/ledger/ledger.hpp"

namespace limber::test {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

using Place = Moment::Place;
using Hook = std::function<void(const Moment&)>;
using Trainer = std::function<void(Job&)>;

inline constexpr int kStepsPerEpoch = 16;  ///< Of the default ledger, which runs two epochs.

inline const Environment kQuickHeartbeat = {{"LIMBER_TIMEOUT_HEARTBEAT", "1"}};

/// Runs `action` on `rank` at `place`, when `steps` optimizer steps have been committed.
Hook at(Place place, int rank, std::int64_t steps, const std::function<void()>& action);

void die();
void freeze();
[[noreturn]] void hang();
void await_file(const std::filesystem::path& path);
void await_frozen(const Process& process);

/// Runs `action` before each later fsync of this process, to stand for a slow or fatal disk.
void before_each_sync(std::function<void()> action);

/// Runs `body` in a fork with user, mount and network namespaces of its own, which the test needs.
void in_namespaces(const std::function<void()>& body);

class Faults : public testing::Test {
 protected:
  Cluster start(int replicas, const Trainer& trainer, const Environment& environment = {});
  Cluster start(int replicas, const LedgerOptions& options, const Environment& environment = {});
  /// One rank of the default ledger.
  Process start_rank(int rank, int replicas, const Environment& environment = {});

  /// Adds a checkpoint of `step`, from two replicas.
  void train_until(std::int64_t step);

  /// The step that a relaunch would resume after.
  [[nodiscard]] std::optional<std::int64_t> saved_step() const;
  /// Newest first.
  [[nodiscard]] std::vector<std::filesystem::path> checkpoints() const;
  /// Every file under checkpoints/, with its contents.
  [[nodiscard]] std::map<std::string, std::string> saved_files() const;

  /// Relaunches the job, which must end with the weights of one that was never disturbed.
  void expect_unharmed(int replicas, LedgerOptions options = {},
                       const Environment& environment = {});

  Scratch scratch;
  std::filesystem::path directory = scratch / "job";
};

}  // namespace limber::test
