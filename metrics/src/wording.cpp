#include "limber/metrics/internal/wording.hpp"

#include <fmt/format.h>

#include <cmath>

namespace limber {

std::string quantity_text(double value) {
  const double size = std::abs(value);
  if (size < 999.5 || !(size < 999.5e9)) return fmt::format("{:.3g}", value);
  if (size < 999.5e3) return fmt::format("{:.3g}k", value / 1e3);
  if (size < 999.5e6) return fmt::format("{:.3g}M", value / 1e6);
  return fmt::format("{:.3g}G", value / 1e9);
}

std::string count_text(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string duration_text(double seconds) {
  if (seconds == 0) return "0 s";
  if (seconds < 999.5e-6) return fmt::format("{:.3g} us", seconds * 1e6);
  if (seconds < 999.5e-3) return fmt::format("{:.3g} ms", seconds * 1e3);
  if (seconds < 60) return fmt::format("{:.3g} s", seconds);
  const bool hours = seconds >= 3599.5;
  const double minor = std::round(hours ? seconds / 60 : seconds);
  return fmt::format("{:.0f} {} {:02.0f} {}", std::floor(minor / 60), hours ? "h" : "min",
                     std::fmod(minor, 60), hours ? "min" : "s");
}

}  // namespace limber
