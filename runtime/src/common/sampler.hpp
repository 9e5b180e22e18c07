#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace limber {

// A checkpoint taken in the middle of a pass relies on these never changing their results.

/// Derives a well-mixed seed from another and a label.
std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t label);
std::uint64_t derive_seed(std::uint64_t seed, std::string_view label);

/// A keyed permutation of [0, size), in constant memory.
class Permutation {
 public:
  Permutation(std::int64_t size, std::uint64_t key);

  /// Replaces each position by the index that stands there.
  void apply(std::span<std::int64_t> positions) const;

 private:
  void walk(std::span<std::int64_t> positions) const;

  std::uint64_t size_;
  std::vector<std::uint16_t> table_;  // for small sizes, where a Feistel network is not uniform
  std::array<std::uint64_t, 6> round_keys_{};
  int low_bits_ = 0;
  int high_bits_ = 0;
};

}  // namespace limber
