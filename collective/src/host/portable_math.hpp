// Arithmetic that gives the same bits on every processor, for what several nodes each work out.

#pragma once

#include <span>

namespace limber {

/// |values|² in double precision. Slower than weighted_sum(), but it cannot overflow. With
/// `factors`, each element's square counts by its factor.
double exact_norm(std::span<const float> values, const float* factors = nullptr);

struct BlendNorms {
  double result = 0;    ///< |values|², afterwards. It overflows in single precision.
  double distance = 0;  ///< |values − other|², before.
};

/// values = own_share·values + other_share·other, which is the same with the two swapped.
BlendNorms blend(std::span<float> values, float own_share, const float* other, float other_share,
                 const float* factors = nullptr);

/// Two bytes for each value, rounded to the nearest, and ties to even.
void pack_bfloat16(std::span<const float> values, void* packed);
void unpack_bfloat16(const void* packed, std::span<float> values);

}  // namespace limber
