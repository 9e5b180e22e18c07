#include "table_layout.hpp"

#include <algorithm>

#include "table_cells.hpp"

namespace limber::tables {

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
  drop_needless_stand_ins();
  for (int column = 0; column < kNumColumns; ++column) {
    if (!places[column]) continue;
    taken[places[column]->index] = true;
    if (tied[column]) repeated = static_cast<Column>(column);
  }
  for (std::size_t index = 0; index < headings.size(); ++index) {
    if (!taken[index]) others.push_back(index);
  }
  missing = find_missing(needs);
}

void Layout::drop_needless_stand_ins() {
  const std::optional<Column> rate =
      has(kStepTime) || has_counters() ? std::nullopt : rate_column();
  for (const Column column : {kThroughput, kReplicaThroughput, kStepRate}) {
    if (column != rate) places[column].reset();
  }
  if (has(kPlacement) || (has(kNodes) && has(kReplicas))) places[kReplicasPerNode].reset();
  if (has(kLocalBatch) && !rate) {
    places[kGlobalBatch].reset();
    places[kAccumulation].reset();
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
    if (!is_missing(headings[index])) named.push_back(headings[index]);
  }
  return named;
}

}  // namespace limber::tables
