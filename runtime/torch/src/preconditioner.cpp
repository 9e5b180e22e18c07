#include "preconditioner.hpp"

#include <ATen/ceil_div.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/div.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "buckets.hpp"

namespace limber {
namespace {

constexpr std::int64_t kMinUpdates = 5;
// Of the tensor's mean. An element that has had no gradient yet, as in a rare token's embedding,
// would otherwise count 1/epsilon² times when it gets one, and swamp the estimate for long.
constexpr double kDamping = 1e-3;
constexpr double kSmallestFloor = 1e-30;

// A factor is bias ÷ (value + floor), where floor = kDamping·mean + bias·epsilon².
double bias_of(const SecondMoment& moment) {
  if (moment.updates < kMinUpdates) return 0;
  const double summed_gain = static_cast<double>(moment.updates) + moment.history.surplus;
  return (1 - std::pow(moment.decay, summed_gain)) / moment.history.scale;
}

double mean_of(std::span<const float> values) {
  std::array<float, 32> sums{};
  const std::size_t whole = values.size() - values.size() % sums.size();
  for (std::size_t at = 0; at < whole; at += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += values[at + lane];
  }
  for (const float value : values.subspan(whole)) sums[0] += value;
  return std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(values.size());
}

// Without LibTorch, whose sums on the host depend on the number of threads.
void fill_on_host(const SecondMoment& moment, const at::Tensor& part) {
  const std::span factors(part.mutable_data_ptr<float>(), part.numel());
  const at::Tensor floats = moment.values.as_strided({part.numel()}, {1}).to(at::kFloat);
  const std::span values(floats.const_data_ptr<float>(), factors.size());
  const double bias = bias_of(moment);
  const double mean = bias > 0 ? mean_of(values) : 0;
  if (!(mean > 0)) {
    std::ranges::fill(factors, 0.0F);
    return;
  }
  const auto floor = static_cast<float>(
      std::max(kDamping * mean + bias * moment.epsilon * moment.epsilon, kSmallestFloor));
  std::ranges::transform(
      values, factors.begin(),
      [scale = static_cast<float>(bias), floor](float value) { return scale / (value + floor); });
}

}  // namespace

Preconditioner::Preconditioner(Buckets& buckets, at::Device device)
    : buckets_(buckets),
      factors_(at::zeros({buckets.padded_size()}, at::TensorOptions(at::kFloat).device(device))) {
  const std::vector<Buckets::Extent> extents = buckets.extents();
  for (const auto& [parameter, offset] : extents) {
    const std::int64_t number = std::ssize(parts_);
    parts_[parameter.unsafeGetTensorImpl()] = {factors_.narrow(0, offset, parameter.numel()),
                                               number};
  }
  if (device.is_cpu()) return;
  const at::Tensor numbers =
      at::full({factors_.numel() / Buckets::kAlignment}, std::ssize(parts_), at::kInt);
  for (const auto& [parameter, offset] : extents) {
    numbers
        .narrow(0, offset / Buckets::kAlignment,
                at::ceil_div(parameter.numel(), Buckets::kAlignment))
        .fill_(parts_.at(parameter.unsafeGetTensorImpl()).number);
  }
  part_of_row_ = numbers.to(device);
}

void Preconditioner::apply(std::span<const SecondMoment> moments) {
  if (factors_.is_cpu()) {
    for (const SecondMoment& moment : moments) {
      const auto part = parts_.find(moment.parameter.unsafeGetTensorImpl());
      if (part != parts_.end()) fill_on_host(moment, part->second.factors);
    }
  } else {
    fill_on_device(moments);
  }
  buckets_.weigh_norms(
      {factors_.const_data_ptr<float>(), static_cast<std::size_t>(factors_.numel())});
}

void Preconditioner::suspend() {
  buckets_.weigh_norms({});
}

void Preconditioner::fill_on_device(std::span<const SecondMoment> moments) const {
  const PlainArithmetic plain;
  // By part: the bias, what turns the moment's sum into its damping, and the rest of the floor.
  const at::Tensor terms = at::zeros({3, std::ssize(parts_) + 1}, at::kFloat);
  auto term = terms.accessor<float, 2>();
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  std::vector<std::int64_t> numbers;
  for (const SecondMoment& moment : moments) {
    const auto part = parts_.find(moment.parameter.unsafeGetTensorImpl());
    const std::int64_t size = moment.values.numel();
    const double bias = bias_of(moment);
    if (part == parts_.end() || size == 0 || bias == 0) continue;
    const auto& [factors, number] = part->second;
    sources.push_back(moment.values.as_strided({size}, {1}));
    targets.push_back(factors);
    numbers.push_back(number);
    term[0][number] = static_cast<float>(bias);
    term[1][number] = static_cast<float>(kDamping / static_cast<double>(size));
    term[2][number] = static_cast<float>(bias * moment.epsilon * moment.epsilon);
  }
  if (sources.empty()) {
    factors_.zero_();
    return;
  }

  at::_foreach_copy_(targets, sources);
  const std::vector<at::Tensor> norms = at::_foreach_norm(targets, 1);
  std::vector<at::Tensor> sums(terms.size(1), at::zeros({}, factors_.options()));
  for (std::size_t at = 0; at < numbers.size(); ++at) sums[numbers[at]] = norms[at];
  const at::Tensor sum = at::stack(sums);
  // The driver has read pageable memory by the time that it returns.
  const at::Tensor sent = terms.to(factors_.options(), /*non_blocking=*/true);
  const at::Tensor biases = sent[0].mul(sum.gt(0));
  const at::Tensor floors = sent[2].addcmul(sent[1], sum).clamp_min_(kSmallestFloor);
  at::Tensor rows = factors_.view({-1, Buckets::kAlignment});
  rows.add_(floors.index_select(0, part_of_row_).unsqueeze(1));
  at::div_out(rows, biases.index_select(0, part_of_row_).unsqueeze(1), rows);
}

}  // namespace limber
