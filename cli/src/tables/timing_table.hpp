#pragma once

#include <cstddef>
#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <vector>

#include "limber/metrics/profile.hpp"
#include "table_groups.hpp"

namespace limber {

// Readers for tables as people save them; docs/fitting.md lists the forms. A table that cannot be
// read is a UsageError naming the line, the column and the cause.

inline constexpr std::int64_t kMaxTableBytes = std::int64_t{256} << 20;
inline constexpr std::size_t kMaxTableKeys = std::size_t{1} << 20;

/// Shared by the tables of one fit.
struct TableOptions {
  tables::RowGroups groups;
  std::optional<int> replicas_per_node;  ///< For a table that counts no nodes.
};

/// Adds a table of step times, or of raw counters, to `profile`. Returns notes on what it ignored
/// or assumed.
std::vector<std::string> read_timing_table(std::istream& input, ProfileTable& profile,
                                           TableOptions& options);
std::vector<std::string> read_timing_table(std::istream& input, ProfileTable& profile);

/// The allocations and local batch sizes in a table, in its order. Adds to `notes` likewise.
std::vector<ProfileKey> read_key_table(std::istream& input, std::vector<std::string>& notes,
                                       std::optional<int> replicas_per_node = {});

/// Adds `row` to the profile. A sync or update time that only one side measured keeps its mean.
void merge_row(ProfileTable& profile, const ProfileKey& key, const ProfileRow& row);

}  // namespace limber
