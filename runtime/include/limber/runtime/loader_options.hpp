#pragma once

#include <cstdint>
#include <optional>

#include "limber/runtime/scaling.hpp"

namespace limber {

/// For DataLoader and StepDriver. They must be equal on all ranks.
struct LoaderOptions {
  /// The global batch; if it adapts, the first and the smallest.
  std::int64_t batch_size = 0;
  /// Set it to let the batch adapt, up to this size.
  std::optional<std::int64_t> max_batch_size;
  /// The largest micro-batch that a replica can hold. Larger shares are accumulated.
  std::optional<std::int64_t> max_local_batch_size;
  /// The batch that the learning rate was tuned for; by default batch_size.
  std::optional<std::int64_t> reference_batch_size;
  ScalingRule scaling = scaling::adascale();
  /// A lone replica that does not accumulate measures gradient noise by halving some
  /// steps. Turning that off needs a fixed batch that is no larger than the reference batch.
  bool halve_steps = true;

  /// DataLoader only: false visits the samples in order.
  bool shuffle = true;
  /// DataLoader only: threads that fetch ahead. With any, the dataset's fetch must be thread-safe.
  int prefetch_threads = 0;

  /// Splits the global batch by the replicas' measured speeds. Ranks may then differ in their
  /// number of micro-batches, and no two runs agree bit for bit.
  bool balance_replicas = false;
};

struct EvalOptions {
  std::int64_t local_batch_size = 0;
  /// Threads that fetch ahead. With any, the dataset's fetch must be thread-safe.
  int prefetch_threads = 0;
};

}  // namespace limber
