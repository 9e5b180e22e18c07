#include "launch/spelling.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace limber {
namespace {

std::string_view section_of(std::string_view key) {
  return key.substr(0, key.rfind('.') + 1);
}

std::string_view last_part(std::string_view key) {
  return key.substr(section_of(key).size());
}

}  // namespace

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from.substr(0, 256)) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replace = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

// A name that was cut short, or else put in the wrong section, is nearer than its letters say.
std::string nearest_name(std::string_view name, const std::vector<std::string>& known) {
  return std::ranges::min(known, {}, [&](const std::string& candidate) {
    const std::size_t distance = edit_distance(name, candidate);
    const bool cut_short =
        candidate.starts_with(name) ||
        (section_of(candidate) == section_of(name) && candidate.ends_with(last_part(name)));
    const bool misplaced = last_part(candidate) == last_part(name);
    return std::tuple(distance > 1 && !cut_short, distance > 1 && !misplaced, distance);
  });
}

}  // namespace limber
