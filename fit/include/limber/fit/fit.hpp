#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "limber/fit/model.hpp"
#include "limber/metrics/profile.hpp"

namespace limber {

struct FitOptions {
  ModelKind kind = ModelKind::kDefault;
  bool report_left_out = false;  ///< Fill FitResult::left_out, which takes five more fits.

  /// While no row spans nodes, these two stand in for one. The link's speed, in Gbit/s, is best as
  /// measured between two nodes, and needs the size of the gradient that a step reduces.
  std::optional<std::int64_t> gradient_bytes;
  std::optional<double> link_gbps;
};

/// A row's mean optimizer step, or its mean accumulation step if it has only those, in seconds.
struct PredictedRow {
  ProfileKey key;
  double measured = 0;
  double predicted = 0;
};

/// How well each row was predicted by a fit that had not seen it.
struct LeftOutScore {
  double mean_error = 0;           ///< The mean of |predicted / measured - 1|.
  double coverage = 0;             ///< The share of rows inside their 90% interval.
  bool whole_allocations = false;  ///< An allocation's rows were left out together.
};

/// Something that the rows cannot tell, so that the model assumes it.
struct DataGap {
  std::string unknown;
  std::string measurement;  ///< What would settle it.
};

struct FitResult {
  ThroughputModel model;
  std::int64_t rows_used = 0;
  double mean_error = 0;                 ///< The mean of |predicted / measured - 1| on those rows.
  std::optional<LeftOutScore> left_out;  ///< Unset unless asked for, and with under three rows.
  std::vector<PredictedRow> worst_rows;  ///< Up to five, the worst first.
  std::vector<DataGap> gaps;
  std::vector<std::string> notes;  ///< What was set aside, and why.
};

/// Fits a model to timed steps. The same table always gives the same result.
///
/// A sync or update time of 0 means that it was not measured. Rows that make no sense are set
/// aside with a note; if none is left, throws a UsageError with the reason.
FitResult fit_model(const ProfileTable& table, const FitOptions& options = {});

}  // namespace limber
