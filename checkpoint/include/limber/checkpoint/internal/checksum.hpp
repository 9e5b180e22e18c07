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

}  // namespace limber
