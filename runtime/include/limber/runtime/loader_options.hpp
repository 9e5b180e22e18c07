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
  /// If the batch adapts or exceeds the reference batch, a lone replica that does not accumulate
  /// measures gradient noise by halving some steps. False refuses such options.
  bool halve_steps = true;

  /// DataLoader only: false visits the samples in order.
  bool shuffle = true;
  /// DataLoader only: threads that fetch ahead. With any, the dataset's fetch must be thread-safe.
  int prefetch_threads = 0;

  /// Splits the global batch by the replicas' measured speeds. Ranks may then differ in their
  /// number of micro-batches, and no two runs agree bit for bit.
  bool balance_replicas = false;

  /// Ends a pass after this many reference batches of samples. The next goes on through the data
  /// from there, and when that runs out, through it again in a new order.
  std::optional<std::int64_t> steps_per_epoch;
  /// DataLoader only: reads the dataset's size, the smallest over the ranks, before each trip
  /// through it.
  bool size_may_grow = false;
};

struct EvalOptions {
  std::int64_t local_batch_size = 0;
  /// Threads that fetch ahead. With any, the dataset's fetch must be thread-safe.
  int prefetch_threads = 0;
};

}  // namespace limber
