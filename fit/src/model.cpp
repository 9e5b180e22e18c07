#include "limber/fit/model.hpp"

#include <ceres/jet.h>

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

double batch_factor(const std::map<std::int64_t, double>& factors, std::int64_t local_bsz) {
  if (factors.empty()) return 1;
  const auto above = factors.lower_bound(local_bsz);
  if (above == factors.end()) return factors.rbegin()->second;
  if (above == factors.begin() || above->first == local_bsz) return above->second;
  const auto below = std::prev(above);
  const auto distance = [&](std::int64_t size) {
    return std::log1p(static_cast<double>(size - below->first) / static_cast<double>(below->first));
  };
  return std::lerp(below->second, above->second, distance(local_bsz) / distance(above->first));
}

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

}  // namespace

Factors Corrections::at(Allocation allocation, std::int64_t local_bsz) const {
  const auto found = allocations.find(allocation);
  Factors factors = found == allocations.end() ? Factors{} : found->second;
  factors.compute *= batch_factor(batches, local_bsz);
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
  const double factor = reach(log_variance(times.optim, uncertainty, doublings));

  // However little is known of the network, it cannot make a step faster than its compute.
  const Dual local = times.compute + times.update;
  const double floor = local.a / reach(log_variance(local, uncertainty, batch_doublings));
  return {std::min(time, std::max(time / factor, floor)), time * factor};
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
