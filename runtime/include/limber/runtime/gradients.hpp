#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace limber {

class Job;
struct GradientsCore;

enum class ElementType { kFloat32, kBfloat16 };
enum class Device { kHost, kCuda };

struct GradientOptions {
  /// Turn it off if every backward pass overwrites the whole buffer.
  bool zero_on_advance = true;
  /// kBfloat16 needs Device::kCuda. Micro-batches are accumulated in float32 either way.
  ElementType element = ElementType::kFloat32;
  /// kCuda is this rank's GPU, as select_gpu() names it. Having none is an error.
  Device device = Device::kHost;
  /// The cudaStream_t on which the trainer writes and reads the gradient; by default the legacy
  /// default stream. It must outlive the Gradients.
  void* stream = nullptr;
};

/// A model's gradient, flat, in memory that the reduction can work on in place. It holds one
/// micro-batch's gradient, and after `step.reduce` has returned true, the global batch's mean.
class Gradients {
 public:
  /// Collective.
  Gradients(Job& job, std::size_t size, GradientOptions options = {});
  Gradients(Gradients&&) noexcept = default;
  Gradients& operator=(Gradients&&) noexcept = default;

  /// The same memory for the object's whole life, aligned to 4,096 bytes. Only for float32 on the
  /// host.
  [[nodiscard]] std::span<float> span();
  [[nodiscard]] std::span<const float> span() const;
  /// The same for any element type and device. On a GPU it is aligned to 256 bytes.
  [[nodiscard]] void* data();
  [[nodiscard]] const void* data() const;
  /// In elements.
  [[nodiscard]] std::size_t size() const;

 private:
  friend GradientsCore& core_of(Gradients& gradients);

  std::shared_ptr<GradientsCore> core_;
};

}  // namespace limber
