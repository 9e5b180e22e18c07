#include "table_groups.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "limber/base/internal/check.hpp"

namespace limber::tables {
namespace {

// A column with more values is a measurement or a counter. The other two bound the memory.
constexpr std::size_t kMostValues = 32;
constexpr std::size_t kMostColumns = 64;
constexpr std::size_t kMostKeys = 512;

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& byte : lower) {
    if (byte >= 'A' && byte <= 'Z') byte = static_cast<char>(byte - 'A' + 'a');
  }
  return lower;
}

std::string heading_at(const Layout& layout, std::size_t index) {
  const std::string& heading = layout.headings[index];
  return letters_of(heading).empty() ? fmt::format("column {}", index + 1) : heading;
}

// The column of that heading, or else the first of the same subject, as "gpu_type" is of "GPU".
std::optional<std::size_t> find_column(const Layout& layout, std::string_view heading) {
  for (const auto reduce : {letters_of, subject_of}) {
    for (std::size_t index = 0; index < layout.headings.size(); ++index) {
      const bool eligible = reduce == letters_of || std::ranges::count(layout.others, index) > 0;
      if (eligible && reduce(heading_at(layout, index)) == reduce(heading)) return index;
    }
  }
  return std::nullopt;
}

}  // namespace

RowGroups::RowGroups(const std::vector<std::string>& where,
                     const std::vector<std::string>& ignored) {
  for (const std::string& text : where) {
    const std::size_t equals = text.find('=');
    const std::string column = text.substr(0, equals);
    require(equals != std::string::npos && !letters_of(column).empty(), "--where",
            tables::quoted(text), "be COLUMN=VALUE");
    std::string value = lower_case(text.substr(equals + 1));
    tidy(value);
    Condition& condition = conditions_[letters_of(column)];
    condition.column = column;
    condition.values.insert(value);
  }
  for (const std::string& column : ignored) ignored_.insert(letters_of(column));
}

void RowGroups::follow_header(const TableReader& table) {
  if (std::exchange(header_line_, table.header_line()) == table.header_line()) return;
  const Layout& layout = table.layout();
  std::set<std::size_t> settled;
  for (auto& [letters, condition] : conditions_) {
    const std::optional<std::size_t> index = find_column(layout, condition.column);
    if (!index) {
      throw UsageError(fmt::format("line {}: --where names the column {}, but the header has {}",
                                   header_line_, tables::quoted(condition.column),
                                   listed(layout.headings)));
    }
    condition.index = *index;
    settled.insert(*index);
  }
  for (const std::string& heading : ignored_) {
    if (const auto index = find_column(layout, heading)) settled.insert(*index);
  }
  std::map<std::size_t, WatchedColumn*> known;  // from earlier headers
  for (auto& [letters, column] : watched_) {
    const auto index = find_column(layout, letters);
    if (index && (!known.contains(*index) || letters_of(heading_at(layout, *index)) == letters)) {
      known[*index] = &column;
    }
  }
  watched_here_.clear();
  for (const std::size_t index : layout.others) {
    const std::string heading = heading_at(layout, index);
    if (settled.contains(index) || ignored_.contains(letters_of(heading))) continue;
    if (known.contains(index)) {
      watched_here_.emplace_back(index, known[index]);
    } else if (watched_.size() < kMostColumns) {
      const auto entry = watched_.try_emplace(letters_of(heading), WatchedColumn{heading}).first;
      watched_here_.emplace_back(index, &entry->second);
    }
  }
}

bool RowGroups::admits(const TableReader& table) {
  follow_header(table);
  bool admitted = true;
  bool unlabelled = false;
  for (auto& [letters, condition] : conditions_) {
    const std::string_view cell = table.cell(condition.index);
    if (condition.seen.size() < kMostValues) condition.seen.emplace(cell);
    if (condition.values.contains(lower_case(cell))) continue;
    admitted = false;
    unlabelled = unlabelled || cell.empty();
  }
  ++rows_;
  admitted_ += admitted ? 1 : 0;
  unlabelled_ += unlabelled ? 1 : 0;
  return admitted;
}

void RowGroups::observe(const TableReader& table, const ProfileKey& key, double step_time) {
  for (const auto& [index, column] : watched_here_) {
    if (column->too_many_values) continue;
    auto& times = column->by_value[std::string(table.cell(index))];
    column->too_many_values = column->by_value.size() > kMostValues;
    if (times.size() >= kMostKeys && !times.contains(key)) continue;
    LogMean& mean = times[key];
    mean = {mean.sum + std::log(step_time), mean.count + 1};
  }
}

void RowGroups::require_a_match() const {
  if (!missed_a_table_) return;
  std::string message = "no row meets --where";
  for (const auto& [letters, condition] : conditions_) {
    message += fmt::format("; {} holds {}", tables::quoted(condition.column),
                           listed({condition.seen.begin(), condition.seen.end()}));
  }
  throw UsageError(message);
}

void RowGroups::finish_table(std::vector<std::string>& notes) {
  missed_a_table_ = missed_a_table_ || admitted_ == 0;
  if (!conditions_.empty()) {
    notes.push_back(fmt::format("kept the {} of {} rows that meet --where", admitted_, rows_));
  }
  if (unlabelled_ > 0) {
    notes.push_back(
        fmt::format("left out {} rows that are empty in a column of --where; if its "
                    "cells were merged, fill them in",
                    unlabelled_));
  }
  for (const auto is_group : {is_named_as_group, is_timed_as_group}) {
    for (const auto& [letters, column] : watched_) {
      if (column.by_value.size() < 2 || !is_group(column)) continue;
      const auto keys = std::views::keys(column.by_value);
      const std::vector<std::string> values(keys.begin(), keys.end());
      throw UsageError(fmt::format(
          "the column {0} tells groups apart ({1}), and one fit describes one group; pick it with "
          "--where {2}, or average over them with --ignore-column {0}",
          tables::quoted(column.heading), listed(values),
          tables::quoted(column.heading + "=" + values[values.front().empty() ? 1 : 0])));
    }
  }
  header_line_ = rows_ = admitted_ = unlabelled_ = 0;
}

}  // namespace limber::tables
