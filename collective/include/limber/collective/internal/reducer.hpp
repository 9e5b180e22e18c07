#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// What a reduction learnt on the way. Every rank gets the same bits.
struct Reduction {
  double weight = 0;     ///< Of all micro-batches on all ranks. If 0, there is no mean.
  double mean_sqr = 0;   ///< |mean|². Not finite if any element of the mean is not.
  double scatter = 0;    ///< Σ weight·|gradient − mean|² over the micro-batches.
  int parts = 0;         ///< Micro-batches whose weight is above 0.
  bool flagged = false;  ///< Whether any rank raised its flag.
};

/// One rank's gradient, with the accumulator behind it.
class GradientBuffer {
 public:
  GradientBuffer() = default;
  GradientBuffer(const GradientBuffer&) = delete;
  GradientBuffer& operator=(const GradientBuffer&) = delete;
  virtual ~GradientBuffer() = default;

  /// Throws for a device's buffer, which has only data().
  [[nodiscard]] virtual std::span<float> values() = 0;
  [[nodiscard]] virtual void* data() { return values().data(); }
  /// The memory that this rank holds for it.
  [[nodiscard]] virtual std::size_t bytes() const = 0;
  virtual void zero() = 0;

  /// Sets the micro-batch aside for the next reduction. With weight 0 it is not even read.
  virtual void accumulate(double weight) = 0;
  virtual void discard_accumulated() = 0;

  /// Collective. Replaces the values by the weighted mean of every rank's micro-batches.
  virtual Reduction reduce(double weight, bool flag) = 0;
  /// Collective. A device's buffer starts its reduction here, behind the trainer's stream, and
  /// returns without waiting for it; the next reduce() only collects the result. So it overlaps
  /// with no thread, and one wait does for all buffers that were queued. The host's does nothing.
  virtual void queue_reduce(double /*weight*/, bool /*flag*/) {}

  /// From now on each element's square counts by its factor in a Reduction's norms; the mean is
  /// unchanged. The factors are finite, the same on every rank, and read until the next call; an
  /// empty span ends it. For a device's buffer they are on that device, written on the trainer's
  /// stream, and aligned and padded to 16 bytes.
  virtual void weigh_norms(std::span<const float> /*factors*/) {}
};

/// How gradients travel between nodes.
enum class Wire : std::uint8_t { kFloat32, kBfloat16 };

/// The data plane for host memory: in place within a node, and over TCP between nodes.
class Reducer {
 public:
  /// Collective.
  Reducer(ControlPlane& plane, bool shared_memory, const Logger& log, Wire wire = Wire::kFloat32);
  ~Reducer();

  /// Collective. The buffer starts zeroed, and must not outlive the reducer.
  std::unique_ptr<GradientBuffer> allocate(std::size_t size);

 private:
  struct Impl;
  class Buffer;
  std::unique_ptr<Impl> impl_;
};

}  // namespace limber
