#include "limber/metrics/internal/profile_json.hpp"

#include <nlohmann/json.hpp>

namespace limber {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ProfileKey, num_nodes, num_replicas, local_bsz)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ProfileRow, accum_count, accum_step_time,
                                                optim_count, optim_step_time, optim_sync_time,
                                                optim_update_time, data_wait_time,
                                                accum_step_time_sqr, optim_step_time_sqr)

nlohmann::json profile_to_json(const ProfileTable& table) {
  nlohmann::json rows = nlohmann::json::array();
  for (const auto& [key, row] : table) rows.emplace_back(key).update(row);
  return rows;
}

ProfileTable profile_from_json(const nlohmann::json& rows) {
  ProfileTable table;
  for (const auto& row : rows) table[row.get<ProfileKey>()] += row.get<ProfileRow>();
  return table;
}

}  // namespace limber
