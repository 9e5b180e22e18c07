#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// Collective. Throws a UsageError on every rank, naming the first field whose value differs.
void require_same_on_all_ranks(ControlPlane& plane, const std::string& what,
                               const std::vector<std::pair<std::string, std::string>>& fields);

/// Collective. Runs `action` on rank 0, and gives every rank its result or its error.
std::string on_rank_0(ControlPlane& plane, const std::string& tag,
                      const std::function<std::string()>& action);

template <class T>
std::string text_of(const std::optional<T>& value) {
  return value ? fmt::format("{}", *value) : "unset";
}

}  // namespace limber
