#include "table_groups.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "limber/base/internal/check.hpp"
#include "table_numbers.hpp"

namespace limber::tables {
namespace {

// A column with more values is a measurement or a counter. The other two bound the memory.
constexpr std::size_t kMostValues = 32;
constexpr std::size_t kMostColumns = 64;
constexpr std::size_t kMostKeys = 512;

// Between two groups' step times, in logarithms: all one way, or at a quarter of them.
constexpr double kSteadyDifference = 0.1;
constexpr double kLargeDifference = 0.4;

// Headings that tell groups apart whatever their times are: the first by names, the second by
// numbers too.
constexpr std::string_view kKinds =
    " gpu gpus device accelerator hardware card cluster platform system interconnect instancetype "
    "machinetype nodetype model arch architecture network net workload application app task "
    "benchmark dataset framework backend optimizer dtype datatype ";
constexpr std::string_view kSettings =
    " precision amp seqlen seqlength sequencelength contextlength imagesize resolution modelsize "
    "params parameters layers hiddensize tp pp tensorparallel pipelineparallel zerostage ";
constexpr std::array<std::string_view, 14> kRepeats{"run",  "rep",   "trial",  "seed",   "epoch",
                                                    "iter", "step",  "time",   "date",   "rank",
                                                    "id",   "index", "sample", "attempt"};

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& byte : lower) {
    if (byte >= 'A' && byte <= 'Z') byte = static_cast<char>(byte - 'A' + 'a');
  }
  return lower;
}

std::string without_digits(std::string text) {
  std::erase_if(text, [](char byte) { return kDigits.find(byte) != std::string_view::npos; });
  return text;
}

std::string heading_at(const Layout& layout, std::size_t index) {
  const std::string& heading = layout.headings[index];
  return letters_of(heading).empty() ? fmt::format("column {}", index + 1) : heading;
}

std::vector<std::string> values_of(const RowGroups::Watched& column) {
  const auto values = std::views::keys(column.by_value);
  return {values.begin(), values.end()};
}

bool is_named_as_group(const RowGroups::Watched& column) {
  const std::string letters = letters_of(column.heading);
  if (is_listed(letters, kSettings)) return true;
  const auto is_kind = [&](std::string_view ending) {
    return letters.ends_with(ending) &&
           is_listed(std::string_view(letters).substr(0, letters.size() - ending.size()), kKinds);
  };
  if (std::ranges::none_of(std::array{"", "type", "name", "kind", "model"}, is_kind)) return false;
  // Under "GPU", 3 and cuda:3 are a device's number, but 3090 is its name.
  return std::ranges::any_of(values_of(column), [](const std::string& value) {
    if (parse_number(value, '.')) return value.size() > 3 && without_digits(value).empty();
    return !is_listed(without_digits(letters_of(value)), " cuda gpu ");
  });
}

// Such as 1, 2, 3 or a, b, c under "run", or a count of five or more under any heading.
bool numbers_repeats(const RowGroups::Watched& column) {
  std::set<std::string> stems;
  std::set<double> numbers;
  for (const std::string& value : values_of(column)) {
    stems.insert(value.size() == 1 ? "" : without_digits(letters_of(value)));
    if (const auto number = parse_number(value, '.')) numbers.insert(*number);
  }
  const auto count = static_cast<double>(numbers.size());
  if (count >= 5 && *numbers.rbegin() - *numbers.begin() == count - 1) return true;
  const std::string letters = letters_of(column.heading);
  const auto is_part = [&](auto word) {
    return letters.starts_with(word) || letters.ends_with(word);
  };
  // A stem that the heading does not share, as in resnet18 and resnet50, names something.
  return std::ranges::any_of(kRepeats, is_part) && stems.size() == 1 &&
         (stems.begin()->size() <= 2 || letters.find(*stems.begin()) != std::string::npos);
}

using Times = std::map<ProfileKey, RowGroups::LogMean>;

bool differ(const Times& first, const Times& second) {
  std::size_t shared = 0;
  std::size_t slower = 0;
  std::size_t faster = 0;
  std::size_t far = 0;
  for (const auto& [key, time] : first) {
    const auto other = second.find(key);
    if (other == second.end()) continue;
    const double difference = time.sum / time.count - other->second.sum / other->second.count;
    ++shared;
    slower += difference > kSteadyDifference ? 1 : 0;
    faster += difference < -kSteadyDifference ? 1 : 0;
    far += std::abs(difference) > kLargeDifference ? 1 : 0;
  }
  // One slow run, or a difference at one or two configurations, may be chance.
  const bool steady = shared >= 3 && 3 * std::max(slower, faster) >= 2 * shared;
  return steady || (far >= 2 && 4 * far >= shared);
}

bool is_timed_as_group(const RowGroups::Watched& column) {
  if (column.too_many_values || numbers_repeats(column)) return false;
  for (auto first = column.by_value.begin(); first != column.by_value.end(); ++first) {
    for (auto second = std::next(first); second != column.by_value.end(); ++second) {
      if (differ(first->second, second->second)) return true;
    }
  }
  return false;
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
  for (auto& [letters, condition] : conditions_) {
    for (condition.index = 0; letters_of(heading_at(layout, condition.index)) != letters;) {
      if (++condition.index < layout.headings.size()) continue;
      throw UsageError(fmt::format("line {}: --where names the column {}, but the header has {}",
                                   header_line_, tables::quoted(condition.column),
                                   listed(layout.headings)));
    }
  }
  watched_here_.clear();
  for (const std::size_t index : layout.others) {
    const std::string heading = heading_at(layout, index);
    const std::string letters = letters_of(heading);
    if (conditions_.contains(letters) || ignored_.contains(letters)) continue;
    if (watched_.size() >= kMostColumns && !watched_.contains(letters)) continue;
    watched_here_.emplace_back(index,
                               &watched_.try_emplace(letters, Watched{heading}).first->second);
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
    if (column->too_many_values || table.cell(index).empty()) continue;
    Times& times = column->by_value[std::string(table.cell(index))];
    column->too_many_values = column->by_value.size() > kMostValues;
    if (times.size() >= kMostKeys && !times.contains(key)) continue;
    LogMean& mean = times[key];
    mean = {mean.sum + std::log(step_time), mean.count + 1};
  }
}

void RowGroups::finish_table(std::vector<std::string>& notes) {
  if (admitted_ == 0) {
    std::string message = "no row meets --where";
    for (const auto& [letters, condition] : conditions_) {
      message += fmt::format("; {} holds {}", tables::quoted(condition.column),
                             listed({condition.seen.begin(), condition.seen.end()}));
    }
    throw UsageError(message);
  }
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
      const std::vector<std::string> values = values_of(column);
      throw UsageError(fmt::format(
          "the column {0} tells groups apart ({1}), and one fit describes one group; pick it with "
          "--where {2}, or average over them with --ignore-column {0}",
          tables::quoted(column.heading), listed(values),
          tables::quoted(column.heading + "=" + values.front())));
    }
  }
  header_line_ = rows_ = admitted_ = unlabelled_ = 0;
}

}  // namespace limber::tables
