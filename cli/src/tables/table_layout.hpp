#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "table_headings.hpp"
#include "table_records.hpp"

namespace limber::tables {

enum class Needs { kKeys, kTimings };

/// Where a header puts each known column. One that stands in for another, as throughput does for
/// the step time, is placed only if it is needed.
struct Layout {
  struct Place {
    std::size_t index = 0;
    std::optional<Unit> unit;
    Match match = Match::kSynonym;
  };

  Layout() = default;
  Layout(const Record& header, Needs needs);

  [[nodiscard]] bool has(Column column) const { return places[column].has_value(); }
  [[nodiscard]] bool has_counters() const { return has(kOptimCount) && has(kOptimStepTime); }
  [[nodiscard]] Column batch_column() const {
    return has(kLocalBatch) ? kLocalBatch : kGlobalBatch;
  }
  /// The column of samples or steps a second, if the step time follows from one.
  [[nodiscard]] std::optional<Column> rate_column() const;
  /// The headings of `others` that are not empty, and are not read.
  [[nodiscard]] std::vector<std::string> other_headings() const;

  std::array<std::optional<Place>, kNumColumns> places;
  std::vector<std::string> headings;
  std::vector<std::size_t> others;                ///< The columns that have no place.
  std::vector<std::size_t> node_like;             ///< Those of them that may count nodes.
  std::optional<std::size_t> unit_index;          ///< The one that gives each row's unit.
  std::optional<std::size_t> spare_global_batch;  ///< The one beside a local batch.
  int known = 0;
  std::optional<Column> missing;
  std::optional<Column> repeated;  ///< Named by two headings, neither more surely.

 private:
  void drop_needless_stand_ins(Needs needs);
  [[nodiscard]] std::optional<Column> find_missing(Needs needs) const;
};

}  // namespace limber::tables
