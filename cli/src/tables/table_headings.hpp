#pragma once

#include <optional>
#include <string_view>

namespace limber::tables {

enum Column {
  kNodes,
  kReplicas,
  kPlacement,
  kReplicasPerNode,
  kGlobalBatch,
  kAccumulation,
  kLocalBatch,  // this and all earlier columns tell the configuration
  kStepCount,
  kAccumCount,
  kOptimCount,
  kThroughput,  // this and all later columns may hold fractions
  kReplicaThroughput,
  kStepRate,
  kStepTime,  // this and all later columns hold times
  kSyncTime,
  kAccumStepTime,
  kOptimStepTime,
  kOptimSyncTime,
  kOptimUpdateTime,
  kDataWaitTime,
  kAccumStepTimeSqr,
  kOptimStepTimeSqr,
  kNumColumns
};

std::string_view column_name(Column column);

/// A unit of time, as `multiple` times ten to the `exponent` seconds.
struct Unit {
  int exponent = 0;
  int multiple = 1;

  friend bool operator==(const Unit&, const Unit&) = default;
};

/// How surely a heading means its column. Beside num_replicas, "workers" means something else.
enum class Match { kInferred, kSynonym, kVariant, kOwnName };

struct Heading {
  Column column;
  std::optional<Unit> unit;
  Match match = Match::kSynonym;
};

/// The column that a header cell names, whatever its case, spacing and punctuation.
std::optional<Heading> parse_heading(std::string_view cell);

/// The column of a rate such as "images/s" or "Throughput per GPU".
std::optional<Column> parse_rate(std::string_view cell);

/// The unit that a cell such as "ms" or "(seconds)" names.
std::optional<Unit> parse_unit(std::string_view cell);

/// The unit that a title such as "All times in ms" states, if it is below a second.
std::optional<Unit> unit_in_title(std::string_view title);

}  // namespace limber::tables
