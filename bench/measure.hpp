#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "limber/base/internal/time.hpp"

namespace limber::bench {

inline bool is_tiny(int argc, char** argv) {
  return argc > 1 && std::string_view(argv[1]) == "--tiny";
}

template <class Action>
double seconds_of(const Action& action) {
  const Clock::time_point began = Clock::now();
  action();
  return seconds_since(began);
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Different on every call.
inline void fill_randomly(std::span<float> values) {
  std::minstd_rand random(std::random_device{}());
  for (float& value : values) value = static_cast<float>(random() >> 7) * 0x1p-23F - 1;
}

/// A benchmark's last line.
inline void print_ratio(double ratio) {
  fmt::print("{{\"ratio\": {:.3f}}}\n", ratio);
}

}  // namespace limber::bench
