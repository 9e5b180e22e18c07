#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <unordered_map>

#include "limber/runtime/internal/adapter.hpp"

namespace limber {

/// Null until the parameter's first update.
template <class State>
State* find_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? nullptr : static_cast<State*>(found->second.get());
}

/// Does `scaling::adam()` with an optimizer's own step, by lending it other options meanwhile. So
/// the rule holds for a subclass and for the fused kernels alike.
class MomentScaling {
 public:
  /// Calls `step` once, and leaves the optimizer's groups and options as they were.
  void step(torch::optim::Optimizer& optimizer, UpdateScaling scaling,
            const std::function<void()>& step);

  /// The summed gain of a parameter's updates, less their number.
  [[nodiscard]] double surplus(const at::Tensor& parameter) const;
  void set_surplus(const at::Tensor& parameter, double surplus);
  [[nodiscard]] bool has_surplus() const { return !surpluses_.empty(); }

 private:
  std::unordered_map<void*, double> surpluses_;  // by parameter, and never 0
};

}  // namespace limber
