#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace limber {

class Job;
struct GradientsCore;

struct GradientOptions {
  /// Turn it off if every backward pass overwrites the whole buffer.
  bool zero_on_advance = true;
};

/// A model's gradient, flat, in memory that the reduction can work on in place. It holds one
/// micro-batch's gradient, and after `step.reduce` has returned true, the global batch's mean.
class Gradients {
 public:
  /// Collective.
  Gradients(Job& job, std::size_t size, GradientOptions options = {});
  Gradients(Gradients&&) noexcept = default;
  Gradients& operator=(Gradients&&) noexcept = default;

  /// The same memory for the object's whole life, aligned to 4,096 bytes.
  [[nodiscard]] std::span<float> span();
  [[nodiscard]] std::span<const float> span() const;
  [[nodiscard]] std::size_t size() const { return span().size(); }

 private:
  friend GradientsCore& core_of(Gradients& gradients);

  std::shared_ptr<GradientsCore> core_;
};

}  // namespace limber
