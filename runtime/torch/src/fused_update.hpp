#pragma once

namespace torch::optim {
class Optimizer;
}

namespace limber {

/// Does the maths of `optimizer.step()`, on the same state, in a few launches for each parameter
/// group where LibTorch's own step takes several for each parameter.
///
/// Returns false, having changed nothing, if the result could differ by more than rounding: for a
/// subclass, a parameter that is listed twice, or a gradient in another layout than its parameter.
[[nodiscard]] bool try_fused_step(torch::optim::Optimizer& optimizer);

}  // namespace limber
