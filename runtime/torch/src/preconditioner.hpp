#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "moment_scaling.hpp"

namespace limber {

class Buckets;

/// An optimizer's running mean of one parameter's squared gradient.
struct SecondMoment {
  at::Tensor parameter;
  at::Tensor values;  ///< Dense, in the parameter's layout, as its gradient is.
  std::int64_t updates = 0;
  MomentHistory history{};
  double decay = 0;
  double epsilon = 0;
};

/// Makes each element count in the buckets' norms by the square of what the optimizer multiplies
/// its gradient by, or not at all while its moment is too young to tell. Every rank gets the same
/// bits, on any number of threads.
class Preconditioner {
 public:
  /// Takes its memory now, so that a batch which fits is not undone later. `buckets` must outlive
  /// it.
  Preconditioner(Buckets& buckets, at::Device device);
  Preconditioner(const Preconditioner&) = delete;
  Preconditioner& operator=(const Preconditioner&) = delete;
  ~Preconditioner() { suspend(); }

  /// On a GPU the host does not wait, and its launches do not grow with the parameters.
  void apply(std::span<const SecondMoment> moments);
  /// The norms are plain until the next apply().
  void suspend();

 private:
  struct Part {
    at::Tensor factors;
    std::int64_t number = 0;
  };

  void fill_on_device(std::span<const SecondMoment> moments) const;

  Buckets& buckets_;
  at::Tensor factors_;
  std::unordered_map<const void*, Part> parts_;  // by parameter
  at::Tensor part_of_row_;  // on a GPU; a row between parts has the number after the last
};

}  // namespace limber
