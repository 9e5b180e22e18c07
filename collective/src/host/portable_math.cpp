// Plain loops, which the compiler vectorises for each instruction set. It is told not to fuse
// multiplications and additions here.

#include "portable_math.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "host/portable_math.cpp"
#include <hwy/foreach_target.h>  // must precede highway.h

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace limber::HWY_NAMESPACE {
namespace {

template <class Element>
HWY_INLINE double sum_in_lanes(std::size_t size, const Element& element) {
  std::array<double, 32> sums{};
  const std::size_t whole = size - size % sums.size();
  for (std::size_t at = 0; at < whole; at += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += element(at + lane);
  }
  for (std::size_t at = whole; at < size; ++at) sums[0] += element(at);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <class Factor>
HWY_INLINE BlendNorms blend_in_lanes(float* HWY_RESTRICT values, std::size_t size, float own_share,
                                     const float* HWY_RESTRICT other, float other_share,
                                     const Factor& factor) {
  constexpr std::size_t kLanes = 32;
  std::array<float, kLanes> results{}, distances{};
  const auto blend_one = [&](std::size_t at, std::size_t lane) {
    const float distance = values[at] - other[at];
    const float result = own_share * values[at] + other_share * other[at];
    results[lane] += factor(at) * result * result;
    distances[lane] += factor(at) * distance * distance;
    values[at] = result;
  };
  const std::size_t whole = size - size % kLanes;
  for (std::size_t at = 0; at < whole; at += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) blend_one(at + lane, lane);
  }
  for (std::size_t at = whole; at < size; ++at) blend_one(at, 0);
  return {std::accumulate(results.begin(), results.end(), 0.0),
          std::accumulate(distances.begin(), distances.end(), 0.0)};
}

}  // namespace

double norm_loop(const float* values, std::size_t size, const float* factors) {
  if (factors == nullptr) {
    return sum_in_lanes(
        size, [values](std::size_t at) { return static_cast<double>(values[at]) * values[at]; });
  }
  return sum_in_lanes(size, [values, factors](std::size_t at) {
    // Only an absurd gradient overflows here, and it is then taken as not finite.
    return static_cast<double>(factors[at] * values[at]) * values[at];
  });
}

BlendNorms blend_loop(float* values, std::size_t size, float own_share, const float* other,
                      float other_share, const float* factors) {
  if (factors == nullptr)
    return blend_in_lanes(values, size, own_share, other, other_share,
                          [](std::size_t) { return 1.0F; });
  return blend_in_lanes(values, size, own_share, other, other_share,
                        [factors](std::size_t at) { return factors[at]; });
}

void pack_loop(const float* values, std::size_t size, std::byte* packed) {
  constexpr std::uint32_t kNan = 0x7FC0;
  for (std::size_t at = 0; at < size; ++at) {
    const auto bits = std::bit_cast<std::uint32_t>(values[at]);
    const auto half = static_cast<std::uint16_t>(
        std::isnan(values[at]) ? kNan : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
    std::memcpy(packed + at * sizeof(half), &half, sizeof(half));
  }
}

void unpack_loop(const std::byte* packed, float* values, std::size_t size) {
  for (std::size_t at = 0; at < size; ++at) {
    std::uint16_t half = 0;
    std::memcpy(&half, packed + at * sizeof(half), sizeof(half));
    values[at] = std::bit_cast<float>(std::uint32_t{half} << 16);
  }
}

}  // namespace limber::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace limber {

HWY_EXPORT(norm_loop);
HWY_EXPORT(blend_loop);
HWY_EXPORT(pack_loop);
HWY_EXPORT(unpack_loop);

double exact_norm(std::span<const float> values, const float* factors) {
  return HWY_DYNAMIC_DISPATCH(norm_loop)(values.data(), values.size(), factors);
}

BlendNorms blend(std::span<float> values, float own_share, const float* other, float other_share,
                 const float* factors) {
  return HWY_DYNAMIC_DISPATCH(blend_loop)(values.data(), values.size(), own_share, other,
                                          other_share, factors);
}

void pack_bfloat16(std::span<const float> values, void* packed) {
  HWY_DYNAMIC_DISPATCH(pack_loop)(values.data(), values.size(), static_cast<std::byte*>(packed));
}

void unpack_bfloat16(const void* packed, std::span<float> values) {
  const auto* bytes = static_cast<const std::byte*>(packed);
  HWY_DYNAMIC_DISPATCH(unpack_loop)(bytes, values.data(), values.size());
}

}  // namespace limber
#endif
