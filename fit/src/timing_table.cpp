#include "limber/fit/internal/timing_table.hpp"

#include <fmt/core.h>

#include <limits>

#include "limber/base/error.hpp"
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

}  // namespace

void merge_row(ProfileTable& profile, const ProfileKey& key, ProfileRow row) {
  ProfileRow& sum = profile[key];
  check_keys(profile.size());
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

std::vector<std::string> read_timing_table(std::istream& input, ProfileTable& profile) {
  TableReader table(input, Needs::kTimings);
  while (table.next()) {
    const ProfileKey key = read_key(table);
    merge_row(profile, key,
              table.layout().has_counters() ? read_counters(table) : read_means(table));
  }
  return table.notes();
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
