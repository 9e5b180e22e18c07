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

// Of one width on every processor. Arrays of sums would not stay in registers.
using Floats = float __attribute__((vector_size(32)));

template <bool kWeighed, class Lanes>
struct Blender {
  HWY_INLINE void operator()(float* values, const float* other, const float* factors) {
    Lanes own{}, theirs{}, factor{};
    std::memcpy(&own, values, sizeof(Lanes));
    std::memcpy(&theirs, other, sizeof(Lanes));
    if (kWeighed) std::memcpy(&factor, factors, sizeof(Lanes));
    const Lanes distance = own - theirs;
    const Lanes result = own_share * own + other_share * theirs;
    results += (kWeighed ? factor * result : result) * result;
    distances += (kWeighed ? factor * distance : distance) * distance;
    std::memcpy(values, &result, sizeof(Lanes));
  }

  float own_share, other_share;
  Lanes results{}, distances{};
};

template <bool kWeighed>
HWY_INLINE BlendNorms blend_in_lanes(float* values, std::size_t size, float own_share,
                                     const float* other, float other_share, const float* factors) {
  constexpr std::size_t kLanes = sizeof(Floats) / sizeof(float);
  Blender<kWeighed, Floats> even{own_share, other_share}, odd{own_share, other_share};
  Blender<kWeighed, float> rest{own_share, other_share};
  std::size_t at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    even(values + at, other + at, factors + at);
    odd(values + at + kLanes, other + at + kLanes, factors + at + kLanes);
  }
  for (; at < size; ++at) rest(values + at, other + at, factors + at);
  const Floats results = even.results + odd.results;
  const Floats distances = even.distances + odd.distances;
  BlendNorms norms{rest.results, rest.distances};
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    norms.result += results[lane];
    norms.distance += distances[lane];
  }
  return norms;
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
  return factors == nullptr
             ? blend_in_lanes<false>(values, size, own_share, other, other_share, /*unread*/ other)
             : blend_in_lanes<true>(values, size, own_share, other, other_share, factors);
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
