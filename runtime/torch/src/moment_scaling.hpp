#pragma once

#include <torch/optim/optimizer.h>

#include <functional>
#include <optional>
#include <unordered_map>

#include "limber/runtime/internal/adapter.hpp"

namespace limber {

/// Null until the parameter's first update.
template <class State>
State* find_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? nullptr : static_cast<State*>(found->second.get());
}

/// As LibTorch's base classes throw it for a method that a subclass has left out.
inline bool is_missing_override(const c10::Error& error) {
  return error.msg().find("has not been") != std::string::npos;
}

/// Nothing for options that do not override get_lr().
inline std::optional<double> rate_of(const torch::optim::OptimizerOptions& options) {
  try {
    return options.get_lr();
  } catch (const c10::Error& error) {
    if (!is_missing_override(error)) throw;
    return std::nullopt;
  }
}

/// What the gains of a parameter's updates have made of its moments.
struct MomentHistory {
  double surplus = 0;  ///< The summed gain, less the number of updates.
  double scale = 1;    ///< The second moment at the reference batch ÷ the one that is stored.

  friend auto operator<=>(const MomentHistory&, const MomentHistory&) = default;
  void serialize(auto& archive) { archive(surplus, scale); }
};

/// Does `scaling::adam()` with an optimizer's own step, by lending it other options meanwhile. So
/// the rule holds for a subclass and for the fused kernels alike.
class MomentScaling {
 public:
  /// Calls `step` once, and leaves the optimizer's groups and options as they were.
  void step(torch::optim::Optimizer& optimizer, const UpdateScaling& scaling,
            const std::function<void()>& step);

  /// Nothing if the parameter has not been updated under the rule.
  [[nodiscard]] std::optional<MomentHistory> history(const at::Tensor& parameter) const;
  void restore(const at::Tensor& parameter, MomentHistory history);

 private:
  template <class Kind>
  void step_as(torch::optim::Optimizer& optimizer, const UpdateScaling& scaling,
               const std::function<void()>& step);

  std::unordered_map<void*, MomentHistory> histories_;  // by parameter
};

}  // namespace limber
