#include "limber/fit/fit.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "corrections.hpp"
#include "estimate.hpp"
#include "gaps.hpp"

namespace limber {
namespace fitting {
namespace {

constexpr std::size_t kMostRows = 20'000;  // more would only cost time and memory
constexpr std::size_t kSearchRows = 96;
constexpr std::size_t kFolds = 5;
constexpr std::size_t kWorstRows = 5;

constexpr double kStrongEvidence = 6;  // in -2 log evidence: odds of 20 to 1

constexpr double kUsualRowDeviation = 0.07;
constexpr double kRowsToShowDeviation = 3;
constexpr double kDeviationPerDoubling = 0.05;

// The deviation of a normal error that covers as many rows as the real errors do.
double row_deviation(const Estimate& estimate, const Corrections& corrections,
                     const TimedRows& rows) {
  std::vector<double> errors;
  for (const TimedRow& row : rows) {
    if (!row.optim) continue;
    const Factors factors = corrections.at(row.shape.allocation, row.key.local_bsz);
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

ThroughputModel fit_rows(TimedRows rows, ModelKind kind) {
  TimedRows few = thin_out(rows, kSearchRows);
  balance_weights(few);
  balance_weights(rows);

  Form form = make_form(ModelKind::kPollux, rows);
  const Estimate rough_pollux = estimate_afresh(form, few);
  Estimate estimate =
      few.size() < rows.size() ? refine(form, rows, {}, rough_pollux) : rough_pollux;
  detail::ModelState state{.kind = kind, .pollux = to_pollux(estimate.terms)};

  if (kind == ModelKind::kDefault) {
    // The further terms stay neutral where the rows clearly do without them. Only they can use a
    // measured update time, so the two fits of such rows cannot be compared.
    const Form extended = make_form(kind, rows);
    const Estimate rough = estimate_afresh(extended, few);
    if (rough.surprise < rough_pollux.surprise + kStrongEvidence ||
        std::ranges::any_of(rows, [](const TimedRow& row) { return bool{row.compute_part}; })) {
      form = extended;
      estimate = rough;
    }
    state.corrections = correct_batches(estimate.terms, rows);
    estimate = refine(form, rows, state.corrections, estimate);
    state.corrections = correct_batches(estimate.terms, rows);
  }
  state.terms = estimate.terms;
  state.measured = measured_range(rows);
  // Taken before allocations are corrected, because it has to hold for those never measured.
  state.uncertainty = {row_deviation(estimate, state.corrections, rows), kDeviationPerDoubling,
                       estimate.log_covariance};
  if (kind == ModelKind::kDefault) correct_allocations(state.terms, rows, state.corrections);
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

// Cross-validates. Given enough allocations it leaves out whole ones, since a row is easily
// guessed from its neighbours and people ask about allocations that they have not tried.
LeftOutScore cross_validate(const TimedRows& rows, ModelKind kind) {
  std::map<Allocation, std::size_t> allocations;
  for (const TimedRow& row : rows) allocations.emplace(row.shape.allocation, allocations.size());
  LeftOutScore result{.whole_allocations = allocations.size() >= 2 * kFolds};

  for (std::size_t fold = 0; fold < std::min(kFolds, rows.size()); ++fold) {
    TimedRows seen;
    TimedRows unseen;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::size_t unit = result.whole_allocations ? allocations[rows[i].shape.allocation] : i;
      (unit % kFolds == fold ? unseen : seen).push_back(rows[i]);
    }
    const ThroughputModel model = fit_rows(std::move(seen), kind);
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

}  // namespace
}  // namespace fitting

FitResult fit_model(const ProfileTable& table, const FitOptions& options) {
  using namespace fitting;
  std::vector<std::string> notes;
  TimedRows rows = timed_rows(table, notes);
  if (rows.size() > kMostRows) {
    notes.push_back(
        fmt::format("fitted an even sample of {} of the {} rows", kMostRows, rows.size()));
    rows = thin_out(rows, kMostRows);
  }
  FitResult result{.model = fit_rows(rows, options.kind),
                   .rows_used = std::ssize(rows),
                   .gaps = find_gaps(rows),
                   .notes = std::move(notes)};
  add_errors(rows, result);
  if (options.report_left_out && rows.size() >= 3) {
    result.left_out = cross_validate(rows, options.kind);
  }
  return result;
}

}  // namespace limber
