#include "limber/fit/fit.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "assumed_link.hpp"
#include "corrections.hpp"
#include "estimate.hpp"
#include "folds.hpp"
#include "gaps.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace fitting {
namespace {

constexpr std::size_t kMostRows = 20'000;  // more would only cost time and memory
constexpr std::size_t kSearchRows = 96;
constexpr std::size_t kWorstRows = 5;

constexpr double kStrongEvidence = 6;  // in -2 log evidence: odds of 20 to 1

constexpr double kUsualRowDeviation = 0.07;
constexpr double kRowsToShowDeviation = 3;
constexpr double kDeviationPerDoubling = 0.03;
constexpr double kSlowerPerDoubling = 0.13;

// The deviation of a normal error that covers as many rows as the real errors do. It has to hold
// for allocations that were never measured, so no row profits from its own allocation's
// corrections.
double row_deviation(const Estimate& estimate, const Corrections& corrections,
                     const TimedRows& rows) {
  std::vector<double> errors;
  for (const TimedRow& row : rows) {
    if (!row.optim) continue;
    Factors factors = corrections.anchors.around(row.shape.allocation, row.key.local_bsz);
    factors.compute *= factor_at(corrections.batches, row.key.local_bsz);
    const double predicted = step_times(estimate.terms, row.shape, factors).optim;
    errors.push_back(std::abs(std::log(predicted) - row.optim.log_seconds));
  }
  if (errors.empty()) return kUsualRowDeviation;
  const auto count = static_cast<double>(errors.size());
  // Among few rows, the 90th percentile would be the one outlier.
  const double shown = count < 20 ? quantile(errors, 0.5) / 0.674 : quantile(errors, 0.9) / 1.645;
  const double freedom = estimate.optim_freedom + kRowsToShowDeviation;
  const double squares =
      count * shown * shown + kRowsToShowDeviation * std::pow(kUsualRowDeviation, 2);
  return std::sqrt(squares / freedom) * (1 + 1 / freedom);  // about as Student's t is wider
}

// Pollux's terms cannot take what a full node has shown to several nodes that were timed less full.
bool must_carry_crowding(const TimedRows& rows) {
  int on_one = 0;
  int on_several = 0;
  for (const TimedRow& row : rows) {
    int& most = row.key.num_nodes == 1 ? on_one : on_several;
    most = std::max(most, row.shape.per_node);
  }
  return on_several > 0 && on_one > on_several;
}

ThroughputModel fit_rows(TimedRows rows, const FitOptions& options) {
  const ModelKind kind = options.kind;
  TimedRows few = thin_out(rows, kSearchRows);
  balance_weights(few);
  balance_weights(rows);

  Form form = make_form(ModelKind::kPollux, rows);
  const Estimate rough_pollux = estimate_afresh(form, few);
  Estimate estimate =
      few.size() < rows.size() ? refine(form, rows, {}, rough_pollux) : rough_pollux;
  detail::ModelState state{
      .kind = kind, .pollux = to_pollux(estimate.terms), .measured = measured_range(rows)};

  bool extended_won = false;
  if (kind == ModelKind::kDefault) {
    // The further terms stay neutral where the rows clearly do without them. Only they can use a
    // measured update time, so the two fits of such rows cannot be compared.
    const Form extended = make_form(kind, rows);
    const Estimate rough = estimate_afresh(extended, few);
    if (rough.surprise < rough_pollux.surprise + kStrongEvidence || must_carry_crowding(rows) ||
        std::ranges::any_of(rows, [](const TimedRow& row) { return bool{row.compute_part}; })) {
      extended_won = true;
      form = extended;
      estimate = rough;
    }
    state.corrections = correct_batches(estimate.terms, rows);
    estimate = refine(form, rows, state.corrections, estimate);
    state.corrections = correct_batches(estimate.terms, rows);
    correct_allocations(estimate.terms, rows, state.corrections);
    add_anchors(estimate.terms, rows, state.corrections);
  }
  state.terms = estimate.terms;
  state.uncertainty = {row_deviation(estimate, state.corrections, rows), kDeviationPerDoubling,
                       estimate.log_covariance, kSlowerPerDoubling};
  if (!shows_link(rows)) {
    assume_link(rows, options, state);
  } else if (kind == ModelKind::kDefault && !extended_won && state.measured.max_nodes == 2) {
    assume_growth(state);
  }
  return state.to_model();
}

PredictedRow compare(const ThroughputModel& model, const TimedRow& row) {
  const Allocation allocation = row.shape.allocation;
  if (!row.optim) {
    return {row.key, row.accum.seconds(), model.accum_step_time(allocation, row.key.local_bsz)};
  }
  return {row.key, row.optim.seconds(), model.optim_step_time(allocation, row.key.local_bsz)};
}

double relative_error(const PredictedRow& row) {
  return std::abs(row.predicted / row.measured - 1);
}

bool inside_interval(const ThroughputModel& model, const TimedRow& row) {
  const PredictedRow times = compare(model, row);
  const auto [low, high] = model.optim_step_interval(row.shape.allocation, row.key.local_bsz);
  // An accumulation step is held to the optimizer step's relative width.
  const double scaled = times.measured / times.predicted *
                        model.optim_step_time(row.shape.allocation, row.key.local_bsz);
  return low <= scaled && scaled <= high;
}

LeftOutScore cross_validate(const TimedRows& rows, const FitOptions& options) {
  const Folds folds = deal_folds(rows);
  LeftOutScore result{.whole_allocations = folds.whole_allocations};
  for (std::size_t fold = 0; fold < kFolds; ++fold) {
    TimedRows seen;
    TimedRows unseen;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      (folds.of_row[i] == fold ? unseen : seen).push_back(rows[i]);
    }
    if (unseen.empty()) continue;
    const ThroughputModel model = fit_rows(std::move(seen), options);
    for (const TimedRow& row : unseen) {
      result.mean_error += relative_error(compare(model, row));
      result.coverage += inside_interval(model, row) ? 1 : 0;
    }
  }
  result.mean_error /= static_cast<double>(rows.size());
  result.coverage /= static_cast<double>(rows.size());
  return result;
}

void add_errors(const TimedRows& rows, FitResult& result) {
  std::vector<PredictedRow> errors;
  errors.reserve(rows.size());
  for (const TimedRow& row : rows) {
    errors.push_back(compare(result.model, row));
    result.mean_error += relative_error(errors.back()) / static_cast<double>(rows.size());
  }
  const auto miss = [](const PredictedRow& row) {
    return std::max(row.predicted / row.measured, row.measured / row.predicted);
  };
  result.worst_rows.resize(std::min(kWorstRows, errors.size()));
  std::ranges::partial_sort_copy(errors, result.worst_rows, std::greater(), miss, miss);
}

void validate(const FitOptions& options) {
  const std::int64_t bytes = options.gradient_bytes.value_or(1);
  require(bytes >= 1, "gradient_bytes", bytes, "be at least 1");
  const double gbps = options.link_gbps.value_or(1);
  require(gbps >= 1e-6 && gbps <= 1e6, "link_gbps", gbps, "be from 1e-6 to 1e6");
  require(!options.link_gbps || options.gradient_bytes, "gradient_bytes", "unset",
          "be given with link_gbps");
}

}  // namespace
}  // namespace fitting

FitResult fit_model(const ProfileTable& table, const FitOptions& options) {
  using namespace fitting;
  validate(options);
  std::vector<std::string> notes;
  TimedRows rows = timed_rows(table, notes);
  if (rows.size() > kMostRows) {
    notes.push_back(
        fmt::format("fitted an even sample of {} of the {} rows", kMostRows, rows.size()));
    rows = thin_out(rows, kMostRows);
  }
  if (options.link_gbps && shows_link(rows)) {
    notes.emplace_back("did not need the link's speed, as some rows span nodes");
  }
  FitResult result{.model = fit_rows(rows, options),
                   .rows_used = std::ssize(rows),
                   .gaps = find_gaps(rows, options),
                   .notes = std::move(notes)};
  add_errors(rows, result);
  if (options.report_left_out && rows.size() >= 3) {
    result.left_out = cross_validate(rows, options);
  }
  return result;
}

}  // namespace limber
