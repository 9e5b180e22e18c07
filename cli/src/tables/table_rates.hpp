#pragma once

#include <optional>
#include <string_view>

#include "table_headings.hpp"

namespace limber::tables {

/// What a heading, a title or a cell says of a throughput's unit. Each may say only a part.
struct RateUnit {
  enum class Counts { kUnstated, kSamples, kSteps, kOther };
  enum class Scope { kUnstated, kJob, kReplica };

  /// In free text, such as "Throughput in images/s per GPU, over 100 Gb/s".
  static RateUnit in_text(std::string_view text);
  /// Of a cell that holds a unit and nothing else, so that an unknown word is another unit.
  static RateUnit of_cell(std::string_view cell);

  /// With what it leaves unstated taken from `other`.
  [[nodiscard]] RateUnit or_else(RateUnit other) const;
  [[nodiscard]] bool contradicts(RateUnit other) const;
  /// The column that has this unit, if one has. Unless stated, it is the job's samples a second.
  [[nodiscard]] std::optional<Column> column() const;

  friend bool operator==(const RateUnit&, const RateUnit&) = default;

  Counts counts = Counts::kUnstated;
  Scope scope = Scope::kUnstated;
};

}  // namespace limber::tables
