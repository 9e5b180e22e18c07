#pragma once

#include <cstdint>
#include <memory>
#include <span>

struct XXH3_state_s;

namespace limber {

/// Unseeded 64-bit XXH3.
class Checksum {
 public:
  Checksum();

  void add(std::span<const char> bytes);
  [[nodiscard]] std::uint64_t value() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

inline std::uint64_t checksum_of(std::span<const char> bytes) {
  Checksum checksum;
  checksum.add(bytes);
  return checksum.value();
}

}  // namespace limber
