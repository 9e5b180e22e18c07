#include "timing_table.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "limber/base/error.hpp"
#include "table_numbers.hpp"
#include "table_reader.hpp"

namespace limber {
namespace {

using namespace tables;

constexpr std::int64_t kMaxReplicas = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxCount = 1'000'000'000'000'000;  // still exact in a double

// Pollux's placement has one digit a node: that node's replicas.
ProfileKey read_placement(const TableReader& table) {
  std::string digits(table.text(kPlacement));
  // A spreadsheet takes it for a number, and may add a decimal or group its thousands.
  if (digits.ends_with(".0") || digits.ends_with(",0")) digits.resize(digits.size() - 2);
  if (auto plain = ungrouped(digits)) digits = std::move(*plain);
  if (digits.empty() || digits.find_first_not_of("123456789") != std::string_view::npos) {
    table.refuse(kPlacement, "be one digit from 1 to 9 for each node");
  }
  ProfileKey key{.num_nodes = static_cast<int>(digits.size()), .num_replicas = 0};
  for (const char digit : digits) key.num_replicas += digit - '0';
  return key;
}

ProfileKey read_key(const TableReader& table) {
  const Layout& layout = table.layout();
  const bool counted = table.has_value(kNodes) && table.has_value(kReplicas);
  ProfileKey key;
  if (layout.has(kPlacement) && !counted) {
    key = read_placement(table);
  } else {
    key.num_nodes = static_cast<int>(table.whole(kNodes, 1, kMaxReplicas));
    key.num_replicas = static_cast<int>(table.whole(kReplicas, 1, kMaxReplicas));
    if (key.num_nodes > key.num_replicas) {
      table.refuse(kNodes, fmt::format("be at most num_replicas ({})", key.num_replicas));
    }
  }
  key.local_bsz = table.whole(kLocalBatch, 1, kMaxCount);
  return key;
}

double seconds_or_zero(const TableReader& table, Column column) {
  return table.has_value(column) ? table.seconds(column) : 0;
}

ProfileRow read_counters(const TableReader& table) {
  const bool accumulated = table.has_value(kAccumCount) || table.has_value(kAccumStepTime);
  return {.accum_count = accumulated ? table.whole(kAccumCount, 0, kMaxCount) : 0,
          .accum_step_time = accumulated ? table.seconds(kAccumStepTime) : 0,
          .optim_count = table.whole(kOptimCount, 0, kMaxCount),
          .optim_step_time = table.seconds(kOptimStepTime),
          .optim_sync_time = seconds_or_zero(table, kOptimSyncTime),
          .optim_update_time = seconds_or_zero(table, kOptimUpdateTime),
          .data_wait_time = seconds_or_zero(table, kDataWaitTime),
          .accum_step_time_sqr = seconds_or_zero(table, kAccumStepTimeSqr),
          .optim_step_time_sqr = seconds_or_zero(table, kOptimStepTimeSqr)};
}

ProfileRow read_means(const TableReader& table) {
  const std::int64_t count =
      table.has_value(kStepCount) ? table.whole(kStepCount, 0, kMaxCount) : 1;
  if (count == 0) return {};
  const double step = table.seconds(kStepTime);
  if (step == 0) table.refuse(kStepTime, "be above 0");
  const auto steps = static_cast<double>(count);
  return {.optim_count = count,
          .optim_step_time = steps * step,
          .optim_sync_time = steps * seconds_or_zero(table, kSyncTime),
          .optim_step_time_sqr = count == 1 ? step * step : 0};  // a mean does not show the spread
}

void check_keys(std::size_t count) {
  if (count <= kMaxTableKeys) return;
  throw UsageError(
      fmt::format("there are more than the limit of {} configurations", kMaxTableKeys));
}

void add_row(ProfileRow& sum, const ProfileKey& key, ProfileRow row) {
  for (const auto count : {&ProfileRow::accum_count, &ProfileRow::optim_count}) {
    if (row.*count > std::numeric_limits<std::int64_t>::max() - sum.*count) {
      throw UsageError(fmt::format("too many steps to count at local_bsz {}", key.local_bsz));
    }
  }
  if (sum.optim_count > 0 && row.optim_count > 0) {
    const double ratio =
        static_cast<double>(row.optim_count) / static_cast<double>(sum.optim_count);
    for (const auto part : {&ProfileRow::optim_sync_time, &ProfileRow::optim_update_time}) {
      if (row.*part == 0) row.*part = sum.*part * ratio;
      if (sum.*part == 0) sum.*part = row.*part / ratio;
    }
  }
  sum += row;
}

// Lines that repeat a configuration, as in a log of every step, become one row. A rare line that is
// far from the rest, such as a first step that compiles kernels, would move that row's mean.
class RepeatedLines {
 public:
  explicit RepeatedLines(ProfileTable& profile) : profile_(profile) {}

  void add(const ProfileKey& key, const ProfileRow& row, std::int64_t line) {
    const int half_octave = static_cast<int>(std::floor(2 * std::log2(mean_of(row))));
    Band& band = bands_.try_emplace({key, half_octave}, Band{.first_line = line}).first->second;
    add_row(band.sum, key, row);
    ++band.lines;
    if (bands_.size() >= kMostBands) flush();
  }

  void flush() {
    std::vector<Band> of_key;
    for (auto entry = bands_.begin(); entry != bands_.end();) {
      const ProfileKey key = entry->first.first;
      of_key.clear();
      for (; entry != bands_.end() && entry->first.first == key; ++entry) {
        of_key.push_back(entry->second);
      }
      merge_without_strays(key, of_key);
    }
    bands_.clear();
  }

  void describe(std::vector<std::string>& notes) const {
    if (strays_ == 0) return;
    notes.push_back(
        fmt::format("ignored {} line{} whose step time is far from the others of its "
                    "configuration, from line {}",
                    strays_, strays_ == 1 ? "" : "s", first_stray_line_));
  }

 private:
  // The lines of one configuration whose times are alike. Only sums are kept, to bound memory.
  struct Band {
    ProfileRow sum;
    std::int64_t lines = 0;
    std::int64_t first_line = 0;
  };

  static constexpr std::size_t kMostBands = std::size_t{1} << 17;
  static constexpr double kStrayFactor = 2;
  static constexpr std::int64_t kLinesPerStray =
      20;  // slow steps that are commoner are a real cost

  static double mean_of(const ProfileRow& row) {
    return row.optim_step_time / static_cast<double>(row.optim_count);
  }

  // By steps, of bands in ascending order.
  static double median_of(const std::vector<Band>& bands) {
    double above = 0;
    for (const Band& band : bands) above += static_cast<double>(band.sum.optim_count);
    const double half = above / 2;
    for (const Band& band : bands) {
      above -= static_cast<double>(band.sum.optim_count);
      if (above <= half) return mean_of(band.sum);
    }
    return mean_of(bands.back().sum);
  }

  void merge_without_strays(const ProfileKey& key, const std::vector<Band>& bands) {
    const double usual = median_of(bands);
    const auto is_stray = [&](const Band& band) {
      return std::max(mean_of(band.sum) / usual, usual / mean_of(band.sum)) > kStrayFactor;
    };
    std::int64_t lines = 0;
    std::int64_t strays = 0;
    for (const Band& band : bands) {
      lines += band.lines;
      if (is_stray(band)) strays += band.lines;
    }
    const bool rare = lines >= 3 && strays <= std::max<std::int64_t>(1, lines / kLinesPerStray);
    for (const Band& band : bands) {
      if (rare && is_stray(band)) {
        strays_ += band.lines;
        first_stray_line_ = std::min(first_stray_line_, band.first_line);
      } else {
        merge_row(profile_, key, band.sum);
      }
    }
  }

  ProfileTable& profile_;
  std::map<std::pair<ProfileKey, int>, Band> bands_;
  std::int64_t strays_ = 0;
  std::int64_t first_stray_line_ = std::numeric_limits<std::int64_t>::max();
};

}  // namespace

void merge_row(ProfileTable& profile, const ProfileKey& key, const ProfileRow& row) {
  add_row(profile[key], key, row);
  check_keys(profile.size());
}

std::vector<std::string> read_timing_table(std::istream& input, ProfileTable& profile) {
  TableReader table(input, Needs::kTimings);
  RepeatedLines repeated(profile);
  while (table.next()) {
    const ProfileKey key = read_key(table);
    if (table.layout().has_counters()) {
      merge_row(profile, key, read_counters(table));
    } else if (const ProfileRow row = read_means(table); row.optim_count == 0) {
      merge_row(profile, key, row);
    } else {
      repeated.add(key, row, table.line());
    }
  }
  repeated.flush();
  std::vector<std::string> notes = table.notes();
  repeated.describe(notes);
  return notes;
}

std::vector<ProfileKey> read_key_table(std::istream& input, std::vector<std::string>& notes) {
  TableReader table(input, Needs::kKeys);
  std::vector<ProfileKey> keys;
  while (table.next()) {
    keys.push_back(read_key(table));
    check_keys(keys.size());
  }
  for (std::string& note : table.notes()) notes.push_back(std::move(note));
  return keys;
}

}  // namespace limber
