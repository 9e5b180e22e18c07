#include "weighted_sum.hpp"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host/weighted_sum.cpp"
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
HWY_INLINE std::size_t sum_block(D d, const Terms& terms, const Targets& targets, std::size_t at,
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
HWY_INLINE Norms sum_range(const Terms& terms, const Targets& targets, std::size_t at,
                           std::size_t end) {
  const hn::ScalableTag<float> d;
  Norms norms;
  while (at + 4 * hn::Lanes(d) <= end) {
    at = sum_block(d, terms, targets, at, std::min(at + kBlock, end), norms);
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

// Only the finiteness check and the norm, for a replica that has nothing to combine. It reads four
// quarters side by side, which the cache delivers faster than one stream.
HWY_INLINE Norms norm_range(const float* values, std::size_t at, std::size_t end) {
  const hn::ScalableTag<float> d;
  const std::size_t n = hn::Lanes(d);
  const std::size_t quarter = (end - at) / (4 * n) * n;
  double total = 0;
  for (const std::size_t last = at + quarter; at < last;) {
    auto sum0 = hn::Zero(d), sum1 = hn::Zero(d), sum2 = hn::Zero(d), sum3 = hn::Zero(d);
    for (const std::size_t stop = std::min(at + kBlock / 4, last); at < stop; at += n) {
      const float* first = values + at;
      const auto v0 = hn::LoadU(d, first), v1 = hn::LoadU(d, first + quarter);
      const auto v2 = hn::LoadU(d, first + 2 * quarter), v3 = hn::LoadU(d, first + 3 * quarter);
      sum0 = hn::MulAdd(v0, v0, sum0);
      sum1 = hn::MulAdd(v1, v1, sum1);
      sum2 = hn::MulAdd(v2, v2, sum2);
      sum3 = hn::MulAdd(v3, v3, sum3);
    }
    total += hn::GetLane(hn::SumOfLanes(d, hn::Add(hn::Add(sum0, sum1), hn::Add(sum2, sum3))));
  }
  for (at += 3 * quarter; at < end; ++at) total += static_cast<double>(values[at]) * values[at];
  return {total, total};
}

// Like sum_block, one vector at a time, with each element's square multiplied by its factor.
template <class D>
HWY_INLINE std::size_t sum_weighed_block(D d, std::span<const Term> terms,
                                         std::span<float* const> targets, const float* factors,
                                         std::size_t at, std::size_t end, Norms& norms) {
  auto of_terms = hn::Zero(d), of_result = hn::Zero(d);
  for (; at + hn::Lanes(d) <= end; at += hn::Lanes(d)) {
    auto sum = hn::Zero(d), squares = hn::Zero(d);
    for (const Term& term : terms) {
      const auto c = hn::Set(d, term.coefficient);
      const auto value = hn::LoadU(d, term.values + at);
      sum = hn::MulAdd(c, value, sum);
      squares = hn::MulAdd(c, hn::Mul(value, value), squares);
    }
    const auto factor = hn::LoadU(d, factors + at);
    of_terms = hn::MulAdd(factor, squares, of_terms);
    of_result = hn::MulAdd(factor, hn::Mul(sum, sum), of_result);
    for (float* target : targets) hn::StoreU(sum, d, target + at);
  }
  norms.terms += hn::GetLane(hn::SumOfLanes(d, of_terms));
  norms.result += hn::GetLane(hn::SumOfLanes(d, of_result));
  return at;
}

}  // namespace

Norms sum_weighed(std::span<const Term> terms, std::span<float* const> targets, std::size_t at,
                  std::size_t end, const float* factors) {
  const hn::ScalableTag<float> d;
  Norms norms;
  while (at + hn::Lanes(d) <= end) {
    at = sum_weighed_block(d, terms, targets, factors, at, std::min(at + kBlock, end), norms);
  }
  sum_weighed_block(hn::CappedTag<float, 1>(), terms, targets, factors, at, end, norms);
  return norms;
}

Norms sum_vectors(std::span<const Term> terms, std::span<float* const> targets, std::size_t begin,
                  std::size_t end) {
  if (terms.size() == 1 && targets.empty() && terms[0].coefficient == 1) {
    return norm_range(terms[0].values, begin, end);
  }
  // Arrays of a known length stay in registers.
  if (terms.size() == 2 && targets.size() == 2) {
    return sum_range(std::array{terms[0], terms[1]}, std::array{targets[0], targets[1]}, begin,
                     end);
  }
  if (terms.size() == 2 && targets.size() == 1) {
    return sum_range(std::array{terms[0], terms[1]}, std::array{targets[0]}, begin, end);
  }
  return sum_range(terms, targets, begin, end);
}

}  // namespace limber::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace limber {

HWY_EXPORT(sum_vectors);
HWY_EXPORT(sum_weighed);

Norms weighted_sum(std::span<const Term> terms, std::span<float* const> targets, std::size_t begin,
                   std::size_t end, const float* factors) {
  if (factors != nullptr) {
    return HWY_DYNAMIC_DISPATCH(sum_weighed)(terms, targets, begin, end, factors);
  }
  return HWY_DYNAMIC_DISPATCH(sum_vectors)(terms, targets, begin, end);
}

}  // namespace limber
#endif
