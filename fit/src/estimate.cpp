#include "estimate.hpp"

#include <ceres/jet.h>

#include <algorithm>
#include <limits>

#include "least_squares.hpp"

namespace limber::fitting {
namespace {

using Dual = ceres::Jet<double, kNumTerms - 2>;  // crowding_time and _carry are never free
using ShortDual = ceres::Jet<double, 8>;         // enough for Pollux's form, and much faster

// Errors follow Student's t, whose pull on the fit fades as a row lies further out.
constexpr double kTailFreedom = 3;
constexpr double kMedianOfT = 0.765;  // the median of |t|

constexpr double kSearchScatter = 0.25;  // wide enough that no row is an outlier at the start
constexpr double kUsualScatter = 0.05;
constexpr double kRowsToShowScatter = 2;
constexpr double kLeastScatter = 0.001;

double value_of(double value) {
  return value;
}

template <int kSize>
double value_of(const ceres::Jet<double, kSize>& value) {
  return value.a;
}

template <class T>
Terms<T> terms_at(const Form& form, const double* x) {
  using std::exp;
  Terms<T> terms;
  for (int term = 0; term < kNumTerms; ++term) terms[term] = T(kTermInfo[term].neutral);
  // A form that can blend a node's own reduction with the traffic carries it over unchanged.
  if (std::ranges::count(form, kStageOverlap, &FreeTerm::term) > 0) terms[kCrowdingCarry] = T(1.0);
  for (int i = 0; i < std::ssize(form); ++i) {
    T unknown(x[i]);
    if constexpr (!std::is_same_v<T, double>) unknown.v[i] = 1;
    const FreeTerm& free = form[i];
    const TermInfo& info = kTermInfo[free.term];
    if (free.term == kSaturation || free.term == kOverlap || free.term == kStageOverlap) {
      terms[free.term] = info.least + (info.most - info.least) / (1.0 + exp(-unknown));
    } else {
      terms[free.term] = free.anchor ? exp(unknown) * terms[*free.anchor] : exp(unknown);
    }
  }
  return terms;
}

// The negative log posterior of a form's unknowns, as a sum of squares.
class Posterior {
 public:
  Posterior(const Form& form, const TimedRows& rows, const Corrections& corrections)
      : form_(form),
        rows_(rows),
        has_update_(std::ranges::count(form, kUpdateTime, &FreeTerm::term) > 0) {
    for (const TimedRow& row : rows) {
      factors_.push_back(corrections.at(row.shape.allocation, row.key.local_bsz));
    }
    for_each_timing(terms_at<double>(form, prior_mean().data()),
                    [&](const Timing&, double, bool) { ++num_timings_; });
  }

  [[nodiscard]] std::vector<double> prior_mean() const {
    std::vector<double> x;
    for (const FreeTerm& free : form_) x.push_back(free.mean);
    return x;
  }

  /// The problem refers to this object. It stops at steps that gain less than `tolerance`.
  [[nodiscard]] LeastSquares problem(Scatter scatter, double tolerance) const {
    const auto evaluate = [this, scatter](const double* x, double* residuals, double* jacobian) {
      if (jacobian && std::ssize(form_) <= ShortDual::DIMENSION) {
        write_residuals<ShortDual>(x, scatter, residuals, jacobian);
      } else if (jacobian) {
        write_residuals<Dual>(x, scatter, residuals, jacobian);
      } else {
        write_residuals<double>(x, scatter, residuals, nullptr);
      }
    };
    return {.num_residuals = num_residuals(), .evaluate = evaluate, .cost_tolerance = tolerance};
  }

  /// Alternates between the unknowns and the scatter around them.
  [[nodiscard]] Estimate settle(Estimate estimate, int rounds) const {
    for (int round = 0; round < rounds; ++round) {
      const Scatter before = estimate.scatter;
      minimise(problem(before, 1e-3 + 1e-5 * num_timings_), estimate.x);
      describe(estimate);
      if (estimate.scatter.compute > 0.7 * before.compute &&
          estimate.scatter.optim > 0.7 * before.optim) {
        break;
      }
    }
    return estimate;
  }

 private:
  [[nodiscard]] int num_residuals() const { return num_timings_ + static_cast<int>(form_.size()); }

  // Calls visit(timing, the model's time for it, whether it includes a reduction).
  template <class T, class Visit>
  void for_each_timing(const Terms<T>& terms, Visit visit) const {
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      const TimedRow& row = rows_[i];
      const StepTimes<T> times = step_times(terms, row.shape, factors_[i]);
      if (row.accum) visit(row.accum, times.compute, false);
      if (row.compute_part && has_update_) visit(row.compute_part, times.compute, false);
      if (row.unsynced) visit(row.unsynced, times.compute + times.update, false);
      if (row.optim) visit(row.optim, times.optim, true);
    }
  }

  template <class T>
  void write_residuals(const double* x, Scatter scatter, double* residuals,
                       double* jacobian) const {
    const std::ptrdiff_t height = num_residuals();
    const std::ptrdiff_t width = std::ssize(form_);
    std::ptrdiff_t row = 0;
    for_each_timing(terms_at<T>(form_, x), [&](const Timing& timing, const T& time, bool reduced) {
      const double seconds = value_of(time);
      const double deviation = reduced ? scatter.optim : scatter.compute;
      const double z = (std::log(seconds) - timing.log_seconds) / deviation;
      const double scale = timing.weight * (kTailFreedom + 1);
      residuals[row] = std::copysign(std::sqrt(scale * std::log1p(z * z / kTailFreedom)), z);
      if constexpr (!std::is_same_v<T, double>) {
        const double by_z = std::abs(z) < 1e-6
                                ? std::sqrt(scale / kTailFreedom)
                                : scale * z / ((kTailFreedom + z * z) * residuals[row]);
        const double by_time = by_z / (deviation * seconds);
        for (int i = 0; i < width; ++i) jacobian[i * height + row] = by_time * time.v[i];
      }
      ++row;
    });
    for (int i = 0; i < width; ++i, ++row) {
      residuals[row] = (x[i] - form_[i].mean) / form_[i].deviation;
      for (int j = 0; jacobian && j < width; ++j) {
        jacobian[j * height + row] = i == j ? 1 / form_[i].deviation : 0;
      }
    }
  }

  // Fills in all that follows from estimate.x, and a new scatter.
  void describe(Estimate& estimate) const {
    const Curvature curvature = curvature_at(problem(estimate.scatter, 0), estimate.x);
    estimate.terms = terms_at<double>(form_, estimate.x.data());
    estimate.log_covariance = log_covariance(estimate.x, curvature.covariance);
    estimate.surprise = curvature.cost + curvature.log_determinant;
    for (const FreeTerm& free : form_) estimate.surprise += 2 * std::log(free.deviation);

    std::array<std::vector<double>, 2> errors;  // of compute timings, and of optimizer steps
    std::array<double, 2> freedom{};
    std::size_t index = 0;
    for_each_timing(estimate.terms, [&](const Timing& timing, double time, bool reduced) {
      const Scatter& scatter = estimate.scatter;
      estimate.surprise += 2 * timing.weight * std::log(reduced ? scatter.optim : scatter.compute);
      // A timing that the fit had to pass through says nothing about the scatter.
      const double spare = std::max(1 - curvature.leverages[index++], 0.01);
      errors[reduced].push_back(std::abs(std::log(time) - timing.log_seconds) / std::sqrt(spare));
      freedom[reduced] += spare;
    });
    estimate.scatter = {scatter_of(errors[0], freedom[0]), scatter_of(errors[1], freedom[1])};
    estimate.optim_freedom = freedom[1];
  }

  static double scatter_of(const std::vector<double>& errors, double freedom) {
    if (errors.empty()) return kUsualScatter;
    const double shown = std::max(quantile(errors, 0.5) / kMedianOfT, kLeastScatter);
    return kUsualScatter *
           std::pow(shown / kUsualScatter, freedom / (freedom + kRowsToShowScatter));
  }

  [[nodiscard]] Terms<Terms<double>> log_covariance(const std::vector<double>& x,
                                                    const std::vector<double>& covariance) const {
    using Square = Eigen::Matrix<double, kNumTerms, kNumTerms>;
    const Terms<Dual> terms = terms_at<Dual>(form_, x.data());
    Square slopes = Square::Zero();
    for (const FreeTerm& free : form_) {
      slopes.row(free.term).head<Dual::DIMENSION>() = terms[free.term].v / terms[free.term].a;
    }
    const std::ptrdiff_t size = std::ssize(form_);
    Square of_unknowns = Square::Zero();
    of_unknowns.topLeftCorner(size, size) = Eigen::MatrixXd::Map(covariance.data(), size, size);
    const Square half = slopes.lazyProduct(of_unknowns);

    Terms<Terms<double>> result{};
    for (int i = 0; i < kNumTerms; ++i) {
      for (int j = 0; j <= i; ++j) result[i][j] = result[j][i] = half.row(i).dot(slopes.row(j));
    }
    return result;
  }

  const Form& form_;
  const TimedRows& rows_;
  bool has_update_;
  std::vector<Factors> factors_;
  int num_timings_ = 0;
};

}  // namespace

Estimate estimate_afresh(const Form& form, const TimedRows& rows) {
  const Posterior posterior(form, rows, {});
  const auto index_of = [&](Term term) {
    return std::ranges::find(form, term, &FreeTerm::term) - form.begin();
  };
  // Local minima hide a reduction behind compute, where its time no longer has a slope. So one
  // start has no overlap, and one has much overlap with a reduction long enough to show. The
  // time per node has no slope either while it is tiny, so one more starts with a large one.
  struct Start {
    double overlap;
    double longer = 0;
    bool large_hops = false;
  };
  Estimate best{.scatter = {kUsualScatter, kUsualScatter}};
  double least_cost = std::numeric_limits<double>::infinity();
  for (const auto& [overlap, longer, large_hops] : {Start{-3.5}, Start{0, 1}, Start{-2, 0, true}}) {
    if (large_hops && index_of(kHopTime) == std::ssize(form)) continue;
    std::vector<double> x = posterior.prior_mean();
    x[index_of(kOverlap)] = overlap;
    x[index_of(kInterTime)] += longer;
    x[index_of(kIntraTime)] += longer;
    if (large_hops) x[index_of(kHopTime)] = -1;
    if (longer == 0) minimise(posterior.problem({kSearchScatter, kSearchScatter}, 0.1), x);
    const double cost = minimise(posterior.problem(best.scatter, 0.03), x);
    if (best.x.empty() || cost < least_cost) {
      least_cost = cost;
      best.x = x;
    }
  }
  return posterior.settle(best, 5);
}

Estimate refine(const Form& form, const TimedRows& rows, const Corrections& corrections,
                const Estimate& start) {
  return Posterior(form, rows, corrections).settle(start, 2);
}

}  // namespace limber::fitting
