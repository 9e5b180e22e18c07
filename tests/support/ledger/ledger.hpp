#pragma once

#include <cstdint>
#include <functional>
#include <limber/limber.hpp>
#include <span>
#include <vector>

namespace limber::test {

/// A dataset whose samples are their own indices.
struct Indices {
  struct Batch {
    std::vector<std::int64_t> indices;
    std::vector<std::uint64_t> seeds;
  };

  std::int64_t count = 0;

  [[nodiscard]] std::int64_t size() const { return count; }
  [[nodiscard]] Batch fetch(const FetchRequest& request) const {
    return {{request.indices.begin(), request.indices.end()},
            {request.seeds.begin(), request.seeds.end()}};
  }
};

/// A place in the ledger's loops, at which a test can raise a signal or throw.
struct Moment {
  enum class Place { kEpochStart, kBackward, kUpdate, kEvaluation, kEpochEnd };

  Place place;
  Job& job;
  Step* step = nullptr;       ///< In kBackward and kUpdate.
  std::span<float> gradient;  ///< Likewise.
};

struct LedgerOptions {
  std::int64_t samples = 1003;
  int epochs = 2;
  LoaderOptions loader{.batch_size = 64};
  std::function<void(const Moment&)> at = [](const Moment&) {};
  /// Turn it off where samples are skipped on purpose.
  bool audit = true;
};

/// A trainer whose gradient is the one-hot of each sample, so that its checkpointed state records
/// which samples were applied. It throws unless, after each epoch, every sample has counted once
/// and the evaluation totals are exact. It also trains a few weights chaotically, on the samples'
/// and the steps' seeds, so that any difference between two runs shows in their hash.
///
/// Every rank prints "left at step N" however it ends. At the end rank 0 prints a JSON object with
/// `steps`, `samples`, `applied`, `batch_size` and `weights_hash`.
void train_ledger(Job& job, const LedgerOptions& options);

}  // namespace limber::test
