#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "limber/fit/model.hpp"

namespace limber {

/// The gradient noise scale is var / sqr reference batches.
struct GradientNoise {
  double sqr = 0;  ///< The true gradient's squared norm.
  double var = 0;  ///< The gradient's variance at the reference batch.
};

/// How many steps at the reference batch one step at `scale` times that batch is worth.
double gain(GradientNoise noise, double scale);

/// What a sample is worth at `scale` times the reference batch, from 0 to 1.
double efficiency(GradientNoise noise, double scale);

enum class Accumulation {
  kIfFaster,     ///< A search tries every way to cut a batch into micro-batches.
  kOnlyOverCap,  ///< It takes the fewest that max_local_batch_size allows, as a job does.
};

/// The global batches that a search may choose from, bounds included.
struct BatchLimits {
  std::int64_t reference_batch_size = 1;  ///< The batch that the learning rate was tuned for.
  std::int64_t min_batch_size = 1;
  std::int64_t max_batch_size = 1;
  std::optional<std::int64_t> max_local_batch_size;  ///< What fits in one replica's memory.
  Accumulation accumulation = Accumulation::kIfFaster;
};

/// A global batch, its split, and what the model expects of it.
struct BatchPlan {
  std::int64_t batch_size = 0;
  std::int64_t local_bsz = 0;  ///< The largest micro-batch; the batch need not divide evenly.
  int accum_steps = 0;         ///< Micro-batches before the one that is reduced.
  double throughput = 0;       ///< Samples a second.
  double efficiency = 0;       ///< 1 if the gradient noise is unknown.
  double goodput = 0;          ///< Throughput times efficiency.
};

/// Predicts one plan. Impossible arguments are a UsageError.
BatchPlan evaluate_plan(const ThroughputModel& model, Allocation allocation,
                        std::int64_t batch_size, int accum_steps, std::int64_t reference_batch_size,
                        std::optional<GradientNoise> noise);

/// The plan of highest goodput, or of highest throughput without `noise`. Among equals, the
/// smallest batch. Exact where at most 256 local batch sizes are possible, and a close search
/// beyond. Impossible limits are a UsageError.
BatchPlan best_plan(const ThroughputModel& model, Allocation allocation, const BatchLimits& limits,
                    std::optional<GradientNoise> noise);

struct ScalingOptions {
  /// An added replica pays if it brings this share of what one replica achieves alone.
  double min_return = 0.25;
};

struct AllocationPlan {
  Allocation allocation;
  BatchPlan plan;
  double speedup = 0;  ///< Goodput over that of the best plan for one replica.
};

struct ScalingPlan {
  std::vector<AllocationPlan> allocations;  ///< In the order given.
  std::size_t last_paying = 0;  ///< The one beyond which more replicas stop paying, as an index.
};

/// The best plan for each of at least one allocation.
ScalingPlan plan_scaling(const ThroughputModel& model, const std::vector<Allocation>& allocations,
                         const BatchLimits& limits, std::optional<GradientNoise> noise,
                         const ScalingOptions& options = {});

}  // namespace limber
