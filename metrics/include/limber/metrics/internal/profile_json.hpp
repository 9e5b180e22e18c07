#pragma once

#include <nlohmann/json_fwd.hpp>

#include "limber/metrics/profile.hpp"

namespace limber {

/// An array with one object a row, whose keys are the fields of ProfileKey and ProfileRow.
nlohmann::json profile_to_json(const ProfileTable& table);
ProfileTable profile_from_json(const nlohmann::json& rows);

}  // namespace limber
