#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "limber/metrics/profile.hpp"
#include "table_kinds.hpp"
#include "table_reader.hpp"

namespace limber::tables {

/// Picks a group of rows, and refuses rows of several groups: an average of two kinds of GPU, or of
/// two models, describes neither. One object sees all the tables of a fit.
class RowGroups {
 public:
  RowGroups() = default;
  /// `where` holds conditions such as "gpu=A100". The `ignored` columns are averaged over.
  RowGroups(const std::vector<std::string>& where, const std::vector<std::string>& ignored);

  /// Whether the current row meets the conditions.
  bool admits(const TableReader& table);
  /// For each admitted row that was timed.
  void observe(const TableReader& table, const ProfileKey& key, double step_time);
  /// After each table. Throws if a column tells groups apart.
  void finish_table(std::vector<std::string>& notes);
  /// For when no input gave a row. Throws if the conditions are to blame.
  void require_a_match() const;

 private:
  struct Condition {
    std::string column;
    std::set<std::string> values;  // any of them
    std::size_t index = 0;
    std::set<std::string> seen;
  };

  void follow_header(const TableReader& table);

  std::map<std::string, Condition> conditions_;  // all three by the letters of a heading
  std::set<std::string> ignored_;
  std::map<std::string, WatchedColumn> watched_;
  bool missed_a_table_ = false;

  // Of the table being read.
  std::int64_t header_line_ = 0;
  std::vector<std::pair<std::size_t, WatchedColumn*>> watched_here_;
  std::int64_t rows_ = 0;
  std::int64_t admitted_ = 0;
  std::int64_t unlabelled_ = 0;
};

}  // namespace limber::tables
