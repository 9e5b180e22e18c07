#include "limber/fit/model.hpp"

#include <cmath>

#include "model_state.hpp"
#include "validate.hpp"

namespace limber {

ThroughputModel::ThroughputModel(const PolluxParameters& parameters)
    : ThroughputModel(State{parameters}) {}

ThroughputModel::ThroughputModel(State state) : state_(std::make_shared<const State>(state)) {}

double ThroughputModel::accum_step_time(Allocation allocation, std::int64_t local_bsz) const {
  validate(allocation, local_bsz);
  return pollux().alpha_c + pollux().beta_c * static_cast<double>(local_bsz);
}

double ThroughputModel::optim_step_time(Allocation allocation, std::int64_t local_bsz) const {
  const double compute = accum_step_time(allocation, local_bsz);
  if (allocation.num_replicas == 1) return compute;
  const PolluxParameters& p = pollux();
  const int further = allocation.num_replicas - 2;
  const double network =
      allocation.num_nodes > 1 ? p.alpha_n + p.beta_n * further : p.alpha_r + p.beta_r * further;
  return compute * std::pow(1 + std::pow(network / compute, p.gamma), 1 / p.gamma);
}

Interval ThroughputModel::optim_step_interval(Allocation allocation, std::int64_t local_bsz) const {
  const double time = optim_step_time(allocation, local_bsz);
  const double factor = std::exp(1.645 * state_->log_deviation);
  return {time / factor, time * factor};
}

const PolluxParameters& ThroughputModel::pollux() const {
  return state_->pollux;
}

}  // namespace limber
