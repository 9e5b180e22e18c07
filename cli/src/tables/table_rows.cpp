#include "table_rows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "limber/base/error.hpp"
#include "table_numbers.hpp"

namespace limber::tables {
namespace {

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

std::int64_t divide_up(std::int64_t whole, std::int64_t parts) {
  return (whole - 1) / parts + 1;
}

bool says_no(std::string_view cell) {
  return is_missing(cell) || is_listed(letters_of(cell), " no false off ");
}

// Before a row is taken to be on one node.
void refuse_signs_of_more_nodes(const TableReader& table, std::int64_t replicas) {
  for (const std::size_t index : table.layout().node_like) {
    const std::string& heading = table.layout().headings[index];
    const std::string_view cell = table.cell(index);
    const std::optional<double> number = parse_number(cell, '.');
    const bool of_each = has_word(heading, " per ") || heading.find('/') != std::string::npos;
    const bool is_list = cell.find_first_of(",;[") != std::string_view::npos;
    const bool several = !number   ? is_list || is_listed(letters_of(cell), " yes true ")
                         : of_each ? *number < static_cast<double>(replicas)
                                   : *number > 1 || has_word(heading, " multi multinode ");
    if (!several || number == 0) continue;
    throw UsageError(fmt::format(
        "line {}: the column {} is {}, so the row may span nodes; count them in a column "
        "num_nodes, or give --replicas-per-node",
        table.line(), tables::quoted(heading), tables::quoted(cell)));
  }
}

}  // namespace

void RowReader::assume(std::string_view what) {
  if (std::ranges::count(assumptions_, what) == 0) assumptions_.emplace_back(what);
}

ProfileKey RowReader::allocation() {
  const Layout& layout = table_.layout();
  if (layout.has(kPlacement) && !(table_.has_value(kNodes) && table_.has_value(kReplicas))) {
    return read_placement(table_);
  }
  const auto count = [&](Column column) { return table_.whole(column, 1, kMaxReplicas); };
  std::int64_t nodes = layout.has(kNodes) ? count(kNodes) : 1;
  const std::int64_t replicas =
      layout.has(kReplicas) ? count(kReplicas) : nodes * count(kReplicasPerNode);
  if (replicas > kMaxReplicas) {
    table_.refuse(kReplicasPerNode, fmt::format("give at most {} replicas", kMaxReplicas));
  }
  if (nodes > replicas)
    table_.refuse(kNodes, fmt::format("be at most num_replicas ({})", replicas));

  if (layout.has(kNodes)) {
    if (!layout.has(kReplicas)) assume("took the replicas to be the nodes times those on each");
  } else if (layout.has(kReplicas) && (layout.has(kReplicasPerNode) || replicas_per_node_)) {
    nodes = divide_up(replicas,
                      layout.has(kReplicasPerNode) ? count(kReplicasPerNode) : *replicas_per_node_);
    assume("took the replicas to fill one node after another");
  } else {
    if (!replicas_per_node_) refuse_signs_of_more_nodes(table_, replicas);
    assume(layout.has(kReplicas)
               ? "took every row to be on one node, as no column counts nodes; if a node holds "
                 "fewer replicas, give --replicas-per-node"
               : "took every row to be on one node, as no column counts nodes");
  }
  return {.num_nodes = static_cast<int>(nodes), .num_replicas = static_cast<int>(replicas)};
}

// The model times one micro-batch, which a step that accumulates does not show.
std::int64_t RowReader::local_batch(int replicas) {
  const Layout& layout = table_.layout();
  if (layout.has(kAccumulation) && !says_no(table_.text(kAccumulation)) &&
      table_.whole(kAccumulation, 0, kMaxCount) > 1) {
    table_.refuse(kAccumulation,
                  "be at most 1: a step that accumulates cannot be fitted. Pick the other rows "
                  "with --where, or remove the column if the times are of one micro-batch");
  }
  if (layout.has(kLocalBatch)) {
    const std::int64_t local = table_.whole(kLocalBatch, 1, kMaxCount);
    if (table_.has_value(kGlobalBatch) &&
        divide_up(table_.whole(kGlobalBatch, 1, kMaxCount), replicas) != local) {
      table_.refuse(kGlobalBatch,
                    "be local_bsz times num_replicas: a step that accumulates cannot be fitted");
    }
    if (layout.spare_global_batch && parse_number(table_.cell(*layout.spare_global_batch), '.') >=
                                         2.0 * replicas * static_cast<double>(local)) {
      assume(
          "took each step time to be of one micro-batch, though the global batch shows "
          "accumulation; if it is of them all, leave those rows out");
    }
    return local;
  }
  assume("took the local batch to be the global one over the replicas, without accumulation");
  return divide_up(table_.whole(kGlobalBatch, replicas, kMaxCount), replicas);
}

ProfileKey RowReader::key() {
  ProfileKey key = allocation();
  key.local_bsz = local_batch(key.num_replicas);
  return key;
}

double RowReader::step_time(const ProfileKey& key) {
  const std::optional<Column> rate = table_.layout().rate_column();
  if (!rate) {
    const double step = table_.seconds(kStepTime);
    if (step == 0) table_.refuse(kStepTime, "be above 0");
    return step;
  }
  const auto [per_second, meaning] = table_.rate(*rate);
  if (meaning == kStepRate) {
    assume("took the step time from the optimizer steps a second");
    return 1 / per_second;
  }
  const double samples = table_.has_value(kGlobalBatch)
                             ? static_cast<double>(table_.whole(kGlobalBatch, 1, kMaxCount))
                             : static_cast<double>(key.local_bsz) * key.num_replicas;
  if (meaning == kReplicaThroughput) {
    assume("took the step time from the throughput, as one replica's samples a second");
    return samples / key.num_replicas / per_second;
  }
  assume("took the step time from the throughput, as the whole job's samples a second");
  return samples / per_second;
}

ProfileRow RowReader::timings(const ProfileKey& key) {
  if (table_.layout().has_counters()) return read_counters(table_);
  const std::int64_t count =
      table_.has_value(kStepCount) ? table_.whole(kStepCount, 0, kMaxCount) : 1;
  if (count == 0) return {};
  const double step = step_time(key);
  const auto steps = static_cast<double>(count);
  return {.optim_count = count,
          .optim_step_time = steps * step,
          .optim_sync_time = steps * seconds_or_zero(table_, kSyncTime),
          .optim_step_time_sqr = count == 1 ? step * step : 0};  // a mean does not show the spread
}

}  // namespace limber::tables
