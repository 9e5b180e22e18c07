#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <span>
#include <vector>

#include "exchange.hpp"
#include "limber/base/error.hpp"
#include "limber/collective/internal/reducer.hpp"

namespace limber {

/// A gradient of float64 on any device. It is summed on the host, by loops whose bits do not
/// depend on the number of threads.
class DoubleBuffer final : public GradientBuffer {
 public:
  DoubleBuffer(ControlPlane& plane, std::int64_t size, at::Device device)
      : plane_(plane),
        values_(at::zeros({size}, at::TensorOptions(at::kDouble).device(device))),
        sums_(size + kTotals) {}

  std::span<float> values() override { throw Error("a gradient of float64 holds no floats"); }
  void* data() override { return values_.data_ptr(); }
  [[nodiscard]] std::size_t bytes() const override { return 2 * values_.nbytes(); }
  void zero() override { values_.zero_(); }

  void accumulate(double weight) override {
    if (weight <= 0) return;
    const at::Tensor on_host = values_.cpu();
    const std::span gradient(on_host.const_data_ptr<double>(), size());
    for (std::size_t at = 0; at < size(); ++at) sums_[at] += weight * gradient[at];
    total(kWeight) += weight;
    total(kSquares) += weight * squared_norm(gradient);
    total(kParts) += 1;
  }

  void discard_accumulated() override { std::ranges::fill(sums_, 0.0); }

  void weigh_norms(std::span<const float> factors) override {
    factors_ = factors.empty() ? at::Tensor()
                               : at::from_blob(const_cast<float*>(factors.data()), values_.sizes(),
                                               values_.options().dtype(at::kFloat));
  }

  Reduction reduce(double weight, bool flag) override {
    accumulate(weight);
    total(kFlags) = flag ? 1 : 0;
    sum_over_ranks(plane_, fmt::format("the reduction of {} gradients of float64", size()), sums_);
    Reduction result{.weight = total(kWeight),
                     .parts = static_cast<int>(total(kParts)),
                     .flagged = total(kFlags) > 0};
    const std::span mean = std::span(sums_).first(size());
    if (result.weight > 0) {
      for (double& sum : mean) sum /= result.weight;
    }
    result.mean_sqr = squared_norm(mean);
    result.scatter = total(kSquares) - result.weight * result.mean_sqr;
    // A gradient that is the whole step's keeps its bits.
    if (weight <= 0 || result.parts > 1 || plane_.size() > 1) {
      values_.copy_(at::from_blob(mean.data(), values_.sizes(), at::kDouble));
    }
    discard_accumulated();
    return result;
  }

 private:
  // What follows the weighted sum of the gradients.
  enum Total : std::uint8_t { kWeight, kSquares, kParts, kFlags, kTotals };

  [[nodiscard]] std::size_t size() const { return sums_.size() - kTotals; }
  double& total(Total which) { return sums_[size() + which]; }

  [[nodiscard]] double squared_norm(std::span<const double> gradient) const {
    const at::Tensor on_host = factors_.defined() ? factors_.cpu() : factors_;
    const float* factors = on_host.defined() ? on_host.const_data_ptr<float>() : nullptr;
    double sum = 0;
    for (std::size_t at = 0; at < gradient.size(); ++at) {
      sum += gradient[at] * gradient[at] * (factors == nullptr ? 1 : factors[at]);
    }
    return sum;
  }

  ControlPlane& plane_;
  at::Tensor values_;
  at::Tensor factors_;
  std::vector<double> sums_;
};

}  // namespace limber
