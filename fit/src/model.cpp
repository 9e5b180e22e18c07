#include "limber/fit/model.hpp"

#include <ceres/jet.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "model_state.hpp"
#include "validate.hpp"

namespace limber {
namespace fitting {
namespace {

using Dual = ceres::Jet<double, kNumTerms>;

constexpr double kNinetyPercent = 1.645;  // standard deviations either side
constexpr double kWidestDeviation = 2;    // a factor of 27 either way already says "unknown"

constexpr std::array kPolluxTerms{
    std::pair{kFixedTime, &PolluxParameters::alpha_c},
    std::pair{kSampleTime, &PolluxParameters::beta_c},
    std::pair{kInterTime, &PolluxParameters::alpha_n},
    std::pair{kInterReplicaTime, &PolluxParameters::beta_n},
    std::pair{kIntraTime, &PolluxParameters::alpha_r},
    std::pair{kIntraReplicaTime, &PolluxParameters::beta_r},
    std::pair{kOverlap, &PolluxParameters::gamma},
};

template <class T>
StepTimes<T> predict(const Terms<T>& terms, const Corrections& corrections, Allocation allocation,
                     std::int64_t local_bsz) {
  validate(allocation, local_bsz);
  return step_times(terms, Shape(allocation, local_bsz), corrections.at(allocation, local_bsz));
}

double doublings_beyond(double value, double limit) {
  return limit > 0 && value > limit ? std::log2(value / limit) : 0;
}

// The variance of log(time), for a time that is `doublings` outside the measured range.
double log_variance(const Dual& time, const Uncertainty& uncertainty, double doublings) {
  double from_terms = 0;
  for (int i = 0; i < kNumTerms; ++i) {
    for (int j = 0; j < kNumTerms; ++j) {
      from_terms += time.v[i] / time.a * uncertainty.covariance[i][j] * (time.v[j] / time.a);
    }
  }
  return std::max(from_terms, 0.0) + std::pow(uncertainty.row_deviation, 2) +
         std::pow(uncertainty.deviation_per_doubling, 2) * doublings;
}

double reach(double variance) {
  return std::exp(kNinetyPercent * std::min(std::sqrt(variance), kWidestDeviation));
}

struct Sides {
  double below = 0;
  double above = 0;
};

// What more nodes than were measured add to the variance of log(time).
Sides variance_of_more_nodes(const detail::ModelState& model, Allocation allocation,
                             std::int64_t local_bsz) {
  const double doublings = doublings_beyond(allocation.num_nodes, model.measured.max_nodes);
  if (doublings == 0) return {};
  const Shape shape(allocation, local_bsz);
  Factors factors = model.corrections.at(allocation, local_bsz);
  const double time = step_times(model.terms, shape, factors).optim;
  const auto variance_at = [&](double traffic) {
    factors.traffic = traffic;
    return std::pow(std::log(step_times(model.terms, shape, factors).optim / time) / kNinetyPercent,
                    2);
  };
  const double traffic = reach(std::pow(model.uncertainty.unmeasured_link, 2));
  return {variance_at(1 / traffic),
          variance_at(traffic) + std::pow(model.uncertainty.slower_per_doubling, 2) * doublings};
}

}  // namespace

Factors Corrections::at(Allocation allocation, std::int64_t local_bsz) const {
  const auto found = allocations.find(allocation);
  Factors factors = found != allocations.end()           ? found->second
                    : anchors.all().contains(allocation) ? Factors{}
                                                         : anchors.around(allocation, local_bsz);
  factors.compute *= factor_at(batches, local_bsz);
  return factors;
}

PolluxParameters to_pollux(const Terms<double>& terms) {
  PolluxParameters parameters;
  for (const auto& [term, member] : kPolluxTerms) parameters.*member = terms[term];
  return parameters;
}

Terms<double> from_pollux(const PolluxParameters& parameters) {
  Terms<double> terms{};
  std::ranges::transform(kTermInfo, terms.begin(), &TermInfo::neutral);
  for (const auto& [term, member] : kPolluxTerms) terms[term] = parameters.*member;
  return terms;
}

void validate_terms(const Terms<double>& terms, ModelKind kind) {
  const auto name = [kind](int term) {
    const TermInfo& info = kTermInfo[term];
    return kind == ModelKind::kPollux && !info.pollux_name.empty() ? info.pollux_name : info.name;
  };
  for (int term = 0; term < kNumTerms; ++term) {
    const TermInfo& info = kTermInfo[term];
    require(terms[term] >= info.least && terms[term] <= info.most, name(term), terms[term],
            fmt::format("be from {} to {}", info.least, info.most));
  }
  const double one_sample = terms[kFixedTime] + terms[kSampleTime];
  require(one_sample >= 1e-30, fmt::format("{} + {}", name(kFixedTime), name(kSampleTime)),
          one_sample, "be at least 1e-30");
}

}  // namespace fitting

ThroughputModel::ThroughputModel(const PolluxParameters& parameters)
    : ThroughputModel(
          detail::ModelState{ModelKind::kPollux, parameters, fitting::from_pollux(parameters)}
              .to_model()) {
  fitting::validate_terms(state_->terms, ModelKind::kPollux);
}

ThroughputModel::ThroughputModel(std::shared_ptr<const detail::ModelState> state)
    : state_(std::move(state)) {}

double ThroughputModel::accum_step_time(Allocation allocation, std::int64_t local_bsz) const {
  return fitting::predict(state_->terms, state_->corrections, allocation, local_bsz).compute;
}

double ThroughputModel::optim_step_time(Allocation allocation, std::int64_t local_bsz) const {
  return fitting::predict(state_->terms, state_->corrections, allocation, local_bsz).optim;
}

TimeInterval ThroughputModel::optim_step_interval(Allocation allocation,
                                                  std::int64_t local_bsz) const {
  using namespace fitting;
  Terms<Dual> terms;
  for (int i = 0; i < kNumTerms; ++i) {
    terms[i] = Dual(state_->terms[i]);
    terms[i].v[i] = state_->terms[i];  // derivatives by the term's logarithm
  }
  const StepTimes<Dual> times = predict(terms, state_->corrections, allocation, local_bsz);

  const MeasuredRange& range = state_->measured;
  const auto batch = static_cast<double>(local_bsz);
  const double batch_doublings = doublings_beyond(batch, static_cast<double>(range.max_local_bsz)) +
                                 doublings_beyond(static_cast<double>(range.min_local_bsz), batch);
  const double doublings = batch_doublings +
                           doublings_beyond(allocation.num_nodes, range.max_nodes) +
                           doublings_beyond(allocation.num_replicas, range.max_replicas);
  const Uncertainty& uncertainty = state_->uncertainty;
  const double time = optim_step_time(allocation, local_bsz);
  const double variance = log_variance(times.optim, uncertainty, doublings);
  const auto [below, above] = variance_of_more_nodes(*state_, allocation, local_bsz);

  // However little is known of the network, it cannot make a step faster than its compute.
  const Dual local = times.compute + times.update;
  const double floor = local.a / reach(log_variance(local, uncertainty, batch_doublings));
  return {std::min(time, std::max(time / reach(variance + below), floor)),
          time * reach(variance + above)};
}

const PolluxParameters& ThroughputModel::pollux() const {
  return state_->pollux;
}

ModelKind ThroughputModel::kind() const {
  return state_->kind;
}

std::vector<ModelTerm> ThroughputModel::terms() const {
  std::vector<ModelTerm> terms;
  for (int term = 0; term < fitting::kNumTerms; ++term) {
    const fitting::TermInfo& info = fitting::kTermInfo[term];
    const std::string_view name = kind() == ModelKind::kPollux ? info.pollux_name : info.name;
    if (name.empty()) continue;
    terms.push_back({std::string(name), state_->terms[term], std::string(info.unit),
                     std::string(info.meaning)});
  }
  return terms;
}

const MeasuredRange& ThroughputModel::measured() const {
  return state_->measured;
}

}  // namespace limber
