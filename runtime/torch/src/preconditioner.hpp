#pragma once

#include <cstdint>
#include <span>

namespace limber {

/// An optimizer's running mean of one parameter's squared gradient.
struct SecondMoment {
  std::span<const float> values;
  std::int64_t updates = 0;
  double decay = 0;
  double epsilon = 0;
};

/// Sets each factor to the square of what the optimizer multiplies that element's gradient by, or
/// all to 0 while the moment is too young to tell. The bits depend on no thread count.
void fill_norm_factors(const SecondMoment& moment, std::span<float> factors);

}  // namespace limber
