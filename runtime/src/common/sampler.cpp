#include "common/sampler.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace limber {
namespace {

constexpr std::int64_t kMaxTable = 4096;
constexpr std::size_t kLanes = 64;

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

void Permutation::apply(std::span<std::int64_t> positions) const {
  if (!table_.empty()) {
    for (std::int64_t& position : positions) position = table_[position];
    return;
  }
  for (std::size_t at = 0; at < positions.size(); at += kLanes) {
    walk(positions.subspan(at, std::min(kLanes, positions.size() - at)));
  }
}

// A Feistel network permutes the next power of two; walking its cycle returns to the range. One
// walk is a chain of dependent multiplications, so several go side by side.
void Permutation::walk(std::span<std::int64_t> positions) const {
  const std::uint64_t low_mask = (std::uint64_t{1} << low_bits_) - 1;
  const std::uint64_t high_mask = (std::uint64_t{1} << high_bits_) - 1;
  std::array<std::uint64_t, kLanes> low{}, high{};
  std::array<std::int64_t*, kLanes> walking{};
  std::size_t count = positions.size();
  std::iota(walking.begin(), walking.begin() + std::ssize(positions), positions.data());
  while (count > 0) {
    for (std::size_t i = 0; i < count; ++i) {
      low[i] = *walking[i] & low_mask;
      high[i] = *walking[i] >> low_bits_;
    }
    for (std::size_t round = 0; round < round_keys_.size(); round += 2) {
      for (std::size_t i = 0; i < count; ++i)
        high[i] ^= mix(low[i] + round_keys_[round]) & high_mask;
      for (std::size_t i = 0; i < count; ++i)
        low[i] ^= mix(high[i] + round_keys_[round + 1]) & low_mask;
    }
    for (std::size_t i = 0, walked = std::exchange(count, 0); i < walked; ++i) {
      const std::uint64_t value = high[i] << low_bits_ | low[i];
      *walking[i] = static_cast<std::int64_t>(value);
      walking[count] = walking[i];
      count += value >= size_ ? 1 : 0;
    }
  }
}

}  // namespace limber
