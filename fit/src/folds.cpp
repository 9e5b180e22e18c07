#include "folds.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <tuple>

namespace limber::fitting {
namespace {

using Counts = std::array<int, kFolds>;  // of rows in each fold

}  // namespace

Folds deal_folds(const TimedRows& rows) {
  std::map<Allocation, Counts> by_allocation;
  for (const TimedRow& row : rows) by_allocation.try_emplace(row.shape.allocation);
  Folds folds{.whole_allocations = by_allocation.size() >= 2 * kFolds};

  std::map<std::int64_t, Counts> by_batch;
  std::map<int, Counts> by_crowding;
  std::map<int, Counts> by_nodes;
  Counts sizes{};
  for (const TimedRow& row : rows) {
    Counts& allocation = by_allocation[row.shape.allocation];
    Counts& batch = by_batch[row.key.local_bsz];
    Counts& crowding = by_crowding[row.shape.per_node];
    Counts& nodes = by_nodes[row.key.num_nodes];
    const auto cost = [&](std::size_t fold) {
      return folds.whole_allocations ? std::tuple(-allocation[fold], crowding[fold] + nodes[fold],
                                                  batch[fold], sizes[fold])
                                     : std::tuple(batch[fold], allocation[fold], sizes[fold], 0);
    };
    const std::size_t fold = std::ranges::min(std::views::iota(std::size_t{0}, kFolds), {}, cost);
    for (Counts* counts : {&allocation, &batch, &crowding, &nodes, &sizes}) ++(*counts)[fold];
    folds.of_row.push_back(fold);
  }
  return folds;
}

}  // namespace limber::fitting
