#include "blend.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "blend.cpp"
#include <hwy/foreach_target.h>  // must precede highway.h

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace limber::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Squares are summed in single precision within a block, and in double precision between blocks.
constexpr std::size_t kBlock = 4096;

// Handles four vectors at a time, to hide the latency of the multiply-adds. Returns where it ended.
template <class D, class Terms, class Targets>
HWY_INLINE std::size_t blend_block(D d, const Terms& terms, const Targets& targets, std::size_t at,
                                   std::size_t end, Norms& norms) {
  const std::size_t n = hn::Lanes(d);
  auto terms_even = hn::Zero(d), terms_odd = hn::Zero(d);
  auto result_even = hn::Zero(d), result_odd = hn::Zero(d);
  for (; at + 4 * n <= end; at += 4 * n) {
    auto sum0 = hn::Zero(d), sum1 = hn::Zero(d), sum2 = hn::Zero(d), sum3 = hn::Zero(d);
    for (const Term& term : terms) {
      const auto c = hn::Set(d, term.coefficient);
      const float* values = term.values + at;
      const auto v0 = hn::LoadU(d, values), v1 = hn::LoadU(d, values + n);
      const auto v2 = hn::LoadU(d, values + 2 * n), v3 = hn::LoadU(d, values + 3 * n);
      sum0 = hn::MulAdd(c, v0, sum0);
      sum1 = hn::MulAdd(c, v1, sum1);
      sum2 = hn::MulAdd(c, v2, sum2);
      sum3 = hn::MulAdd(c, v3, sum3);
      terms_even = hn::MulAdd(c, hn::MulAdd(v0, v0, hn::Mul(v2, v2)), terms_even);
      terms_odd = hn::MulAdd(c, hn::MulAdd(v1, v1, hn::Mul(v3, v3)), terms_odd);
    }
    result_even = hn::Add(result_even, hn::MulAdd(sum0, sum0, hn::Mul(sum2, sum2)));
    result_odd = hn::Add(result_odd, hn::MulAdd(sum1, sum1, hn::Mul(sum3, sum3)));
    for (float* target : targets) {
      hn::StoreU(sum0, d, target + at);
      hn::StoreU(sum1, d, target + at + n);
      hn::StoreU(sum2, d, target + at + 2 * n);
      hn::StoreU(sum3, d, target + at + 3 * n);
    }
  }
  norms.terms += hn::GetLane(hn::SumOfLanes(d, hn::Add(terms_even, terms_odd)));
  norms.result += hn::GetLane(hn::SumOfLanes(d, hn::Add(result_even, result_odd)));
  return at;
}

template <class Terms, class Targets>
HWY_INLINE Norms blend_range(const Terms& terms, const Targets& targets, std::size_t at,
                             std::size_t end) {
  const hn::ScalableTag<float> d;
  Norms norms;
  while (at + 4 * hn::Lanes(d) <= end) {
    at = blend_block(d, terms, targets, at, std::min(at + kBlock, end), norms);
  }
  for (; at < end; ++at) {
    float sum = 0;
    for (const Term& term : terms) {
      const float value = term.values[at];
      sum += term.coefficient * value;
      norms.terms += static_cast<double>(term.coefficient) * value * value;
    }
    norms.result += static_cast<double>(sum) * sum;
    for (float* target : targets) target[at] = sum;
  }
  return norms;
}

// Only the finiteness check and the norm, for a replica that has nothing to combine.
HWY_INLINE Norms norm_range(const float* values, std::size_t at, std::size_t end) {
  const hn::ScalableTag<float> d;
  const std::size_t n = hn::Lanes(d);
  double total = 0;
  while (at + 4 * n <= end) {
    auto sum0 = hn::Zero(d), sum1 = hn::Zero(d), sum2 = hn::Zero(d), sum3 = hn::Zero(d);
    for (const std::size_t stop = std::min(at + kBlock, end); at + 4 * n <= stop; at += 4 * n) {
      const auto v0 = hn::LoadU(d, values + at), v1 = hn::LoadU(d, values + at + n);
      const auto v2 = hn::LoadU(d, values + at + 2 * n), v3 = hn::LoadU(d, values + at + 3 * n);
      sum0 = hn::MulAdd(v0, v0, sum0);
      sum1 = hn::MulAdd(v1, v1, sum1);
      sum2 = hn::MulAdd(v2, v2, sum2);
      sum3 = hn::MulAdd(v3, v3, sum3);
    }
    total += hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
  }
  for (; at < end; ++at) total += static_cast<double>(values[at]) * values[at];
  return {total, total};
}

}  // namespace

Norms blend_vectors(std::span<const Term> terms, std::span<float* const> targets, std::size_t begin,
                    std::size_t end) {
  if (terms.size() == 1 && targets.empty() && terms[0].coefficient == 1) {
    return norm_range(terms[0].values, begin, end);
  }
  // Arrays of a known length stay in registers.
  if (terms.size() == 2 && targets.size() == 2) {
    return blend_range(std::array{terms[0], terms[1]}, std::array{targets[0], targets[1]}, begin,
                       end);
  }
  if (terms.size() == 2 && targets.size() == 1) {
    return blend_range(std::array{terms[0], terms[1]}, std::array{targets[0]}, begin, end);
  }
  return blend_range(terms, targets, begin, end);
}

}  // namespace limber::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace limber {

HWY_EXPORT(blend_vectors);

Norms blend(std::span<const Term> terms, std::span<float* const> targets, std::size_t begin,
            std::size_t end) {
  return HWY_DYNAMIC_DISPATCH(blend_vectors)(terms, targets, begin, end);
}

double exact_norm(std::span<const float> values) {
  // A float's square is exact in a double, so fused and separate multiply-adds agree.
  std::array<double, 16> sums{};
  const std::size_t whole = values.size() - values.size() % sums.size();
  for (std::size_t at = 0; at < whole; at += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) {
      sums[lane] += static_cast<double>(values[at + lane]) * values[at + lane];
    }
  }
  for (const float value : values.subspan(whole)) sums[0] += static_cast<double>(value) * value;
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace limber
#endif
