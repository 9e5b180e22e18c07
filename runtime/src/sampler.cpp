#include "sampler.hpp"

#include <bit>
#include <numeric>
#include <utility>

namespace limber {
namespace {

constexpr std::int64_t kMaxTable = 4096;

// SplitMix64's finaliser.
std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t label) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return mix(mix(seed + kGoldenRatio) + label * kGoldenRatio);
}

std::uint64_t derive_seed(std::uint64_t seed, std::string_view label) {
  for (const char letter : label) seed = derive_seed(seed, static_cast<unsigned char>(letter));
  return seed;
}

Permutation::Permutation(std::int64_t size, std::uint64_t key) : size_(size) {
  if (size <= kMaxTable) {
    // Fisher-Yates by hand, since std::shuffle differs between standard libraries.
    table_.resize(size);
    std::iota(table_.begin(), table_.end(), std::uint16_t{0});
    for (std::uint64_t i = 1; i < size_; ++i)
      std::swap(table_[i], table_[derive_seed(key, i) % (i + 1)]);
    return;
  }
  for (std::size_t round = 0; round < round_keys_.size(); ++round) {
    round_keys_[round] = derive_seed(key, round);
  }
  const auto bits = static_cast<int>(std::bit_width(size_ - 1));
  low_bits_ = bits / 2;
  high_bits_ = bits - low_bits_;
}

std::int64_t Permutation::operator()(std::int64_t position) const {
  if (!table_.empty()) return table_[position];
  // A Feistel network permutes the next power of two; walking its cycle returns to the range.
  const std::uint64_t low_mask = (std::uint64_t{1} << low_bits_) - 1;
  const std::uint64_t high_mask = (std::uint64_t{1} << high_bits_) - 1;
  std::uint64_t value = position;
  do {
    std::uint64_t low = value & low_mask;
    std::uint64_t high = value >> low_bits_;
    for (std::size_t round = 0; round < round_keys_.size(); round += 2) {
      high ^= mix(low + round_keys_[round]) & high_mask;
      low ^= mix(high + round_keys_[round + 1]) & low_mask;
    }
    value = high << low_bits_ | low;
  } while (value >= size_);
  return static_cast<std::int64_t>(value);
}

}  // namespace limber
