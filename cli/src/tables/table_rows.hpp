#pragma once

#include <optional>
#include <string>
#include <vector>

#include "limber/metrics/profile.hpp"
#include "table_reader.hpp"

namespace limber::tables {

/// Turns the reader's current row into the profile's terms, and remembers what it had to assume.
class RowReader {
 public:
  /// `replicas_per_node` is for a table that counts no nodes.
  RowReader(const TableReader& table, std::optional<int> replicas_per_node)
      : table_(table), replicas_per_node_(replicas_per_node) {}

  ProfileKey key();
  ProfileRow timings(const ProfileKey& key);
  [[nodiscard]] const std::vector<std::string>& assumptions() const { return assumptions_; }

 private:
  ProfileKey allocation();
  std::int64_t local_batch(int replicas);
  double step_time(const ProfileKey& key);
  void assume(std::string_view what);

  const TableReader& table_;
  std::optional<int> replicas_per_node_;
  std::vector<std::string> assumptions_;
};

}  // namespace limber::tables
