#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "limber/collective/internal/reception.hpp"

namespace limber {

/// Members call each other at a change, which takes two descriptors for each.
inline constexpr int kMaxElasticReplicas = 256;

struct Member {
  Contact contact;
  std::string launch_id;  ///< As its launcher gave them.
  int launch_rank = 0;
  int gpu = -1;           ///< Unless it has opened none.
  bool newcomer = false;  ///< It has yet to get through the trainer's set-up with the others.
  bool holds_state = false;
};

/// One generation of a job that resizes without a restart.
struct ElasticRoster {
  std::map<std::string, std::string> program;  ///< Hashes of what a joiner must match, by name.
  std::string launch_id;                       ///< Of the launch that began the job's processes.
  int min_replicas = 1;
  int max_replicas = 1;
  std::vector<Member> members;    ///< By rank. None while a launch is still starting.
  std::string state;              ///< Names what the group starts from; empty for the checkpoint.
  std::set<std::string> refused;  ///< Newcomers whose set-up disagreed.

  [[nodiscard]] std::optional<int> rank_of(const std::string& id) const;
};

/// What a job directory says of its latest generation.
struct ElasticStatus {
  std::uint64_t generation = 0;
  std::optional<ElasticRoster> roster;  ///< Unless that generation is not elastic.
  std::optional<int> ending;            ///< The job's exit code, once it cannot go on.
};

ElasticStatus read_elastic_status(const std::filesystem::path& job_directory);

}  // namespace limber
