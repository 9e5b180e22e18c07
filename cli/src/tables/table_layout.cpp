#include "table_layout.hpp"

#include <algorithm>

#include "table_cells.hpp"

namespace limber::tables {

namespace {

bool may_count_nodes(std::string_view heading) {
  return has_word(heading, " nodes hosts machines servers instances vms pods containers boxes ") ||
         has_word(heading, " nodelist hostlist multinode npods numpods ") ||
         (has_word(heading, " node host machine server instance vm pod container ") &&
          (has_word(heading, " count num n list multi per ") ||
           heading.find_first_of("/#") != std::string_view::npos));
}

}  // namespace

Layout::Layout(const Record& header, Needs needs) : headings(header.cells) {
  std::array<bool, kNumColumns> tied{};
  std::vector<bool> taken(headings.size());
  for (std::size_t index = 0; index < headings.size(); ++index) {
    const std::optional<Heading> heading = parse_heading(headings[index]);
    if (!heading) continue;
    taken[index] = needs == Needs::kKeys && heading->column > kLocalBatch;  // and never read
    if (taken[index]) continue;
    std::optional<Place>& place = places[heading->column];
    if (!place) ++known;
    if (place && heading->match >= place->match)
      tied[heading->column] = heading->match == place->match;
    if (!place || heading->match > place->match) place = {index, heading->unit, heading->match};
  }
  drop_needless_stand_ins(needs);
  if (has(kLocalBatch)) tied[kAccumulation] = false;
  for (int column = 0; column < kNumColumns; ++column) {
    if (!places[column]) continue;
    taken[places[column]->index] = true;
    if (tied[column]) repeated = static_cast<Column>(column);
  }
  for (std::size_t index = 0; index < headings.size(); ++index) {
    if (taken[index]) continue;
    others.push_back(index);
    const std::string letters = letters_of(headings[index]);
    std::string_view of = letters;
    if (remove_ending(of, {"unit", "units"}) &&
        (of.empty() ||
         is_listed(of, rate_column() ? " throughput rate speed metric " : " time steptime "))) {
      unit_index = index;
    }
    if (may_count_nodes(headings[index])) node_like.push_back(index);
  }
  missing = find_missing(needs);
}

void Layout::drop_needless_stand_ins(Needs needs) {
  const std::optional<Column> rate =
      has(kStepTime) || has_counters() ? std::nullopt : rate_column();
  for (const Column column : {kThroughput, kReplicaThroughput, kStepRate}) {
    if (column != rate) places[column].reset();
  }
  for (const Column column : {kNodes, kReplicas}) {
    if (has(kPlacement) && has(column) && places[column]->match == Match::kInferred) {
      places[column].reset();
    }
  }
  if (has(kPlacement) || (has(kNodes) && has(kReplicas))) places[kReplicasPerNode].reset();
  if (has(kLocalBatch) && !rate) {
    const bool timed_whole = needs == Needs::kTimings && !has_counters();
    if (has(kGlobalBatch) && timed_whole) spare_global_batch = places[kGlobalBatch]->index;
    places[kGlobalBatch].reset();
    if (!timed_whole) places[kAccumulation].reset();
  }
}

std::optional<Column> Layout::find_missing(Needs needs) const {
  if (!has(kPlacement) && !has(kReplicas) && !has(kReplicasPerNode)) return kReplicas;
  if (!has(batch_column())) return kLocalBatch;
  if (needs == Needs::kKeys) return std::nullopt;
  if (has_counters()) {
    if (has(kAccumCount) == has(kAccumStepTime)) return std::nullopt;
    return has(kAccumCount) ? kAccumStepTime : kAccumCount;
  }
  if (has(kStepTime) || rate_column()) return std::nullopt;
  return has(kOptimStepTime) ? kOptimCount : has(kOptimCount) ? kOptimStepTime : kStepTime;
}

std::optional<Column> Layout::rate_column() const {
  for (const Column column : {kThroughput, kReplicaThroughput, kStepRate}) {
    if (has(column)) return column;
  }
  return std::nullopt;
}

std::vector<std::string> Layout::other_headings() const {
  std::vector<std::string> named;
  for (const std::size_t index : others) {
    if (!is_missing(headings[index]) && index != unit_index) named.push_back(headings[index]);
  }
  return named;
}

}  // namespace limber::tables
