#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace limber {

struct WeightedSum {
  double sum = 0;  ///< Of each value times its weight.
  double weight = 0;

  WeightedSum& operator+=(const WeightedSum& other) {
    sum += other.sum;
    weight += other.weight;
    return *this;
  }
  void serialize(auto& archive) { archive(sum, weight); }
};

/// What the trainer has given to step.scalar, by step and name.
using BatchSums = std::map<std::int64_t, std::map<std::string, WeightedSum>>;

void add_batch_sums(BatchSums& total, const BatchSums& part);

/// No sums are no bytes.
std::string encode_batch_sums(const BatchSums& sums);
BatchSums decode_batch_sums(std::string_view bytes);

}  // namespace limber
