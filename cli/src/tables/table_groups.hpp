#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "limber/metrics/profile.hpp"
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
  /// After each table. Throws if no row was admitted, or if a column tells groups apart.
  void finish_table(std::vector<std::string>& notes);

  /// The mean logarithm of each configuration's step times.
  struct LogMean {
    double sum = 0;
    double count = 0;
  };
  struct Watched {
    std::string heading;
    std::map<std::string, std::map<ProfileKey, LogMean>> by_value;
    bool too_many_values = false;
  };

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
  std::map<std::string, Watched> watched_;

  // Of the table being read.
  std::int64_t header_line_ = 0;
  std::vector<std::pair<std::size_t, Watched*>> watched_here_;
  std::int64_t rows_ = 0;
  std::int64_t admitted_ = 0;
  std::int64_t unlabelled_ = 0;
};

}  // namespace limber::tables
