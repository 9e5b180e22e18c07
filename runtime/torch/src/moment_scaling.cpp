#include "moment_scaling.hpp"

#include <ATen/ops/_foreach_mul.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>

#include <cmath>
#include <map>

namespace limber {
namespace {

namespace optim = torch::optim;
using Groups = std::vector<optim::OptimizerParamGroup>;

// Of one parameter, with the coming update.
struct History {
  double updates = 0;
  double summed_gain = 0;

  friend auto operator<=>(const History&, const History&) = default;
};

// LibTorch corrects a moment's bias as if every update had used this one's beta. The rate and
// epsilon make up the difference.
template <class Options>
Options adam_options(Options options, UpdateScaling scaling, History history) {
  const double gain = scaling.moment_gain;
  const auto [beta1, beta2] = options.betas();
  const auto miscorrection = [&](double beta) {
    return (1 - std::pow(beta, gain * history.updates)) / (1 - std::pow(beta, history.summed_gain));
  };
  const double rate = options.lr() * scaling.lr_factor;
  options.betas({std::pow(beta1, gain), std::pow(beta2, gain)});
  options.lr(rate * miscorrection(beta1) / std::sqrt(miscorrection(beta2)));
  options.eps(options.eps() / std::sqrt(miscorrection(beta2)));
  if (std::same_as<Options, optim::AdamWOptions> && rate > 0) {
    const double reference_decay = std::min(1.0, rate / std::sqrt(gain) * options.weight_decay());
    options.weight_decay(-std::expm1(gain * std::log1p(-reference_decay)) / options.lr());
  }
  return options;
}

template <class Options, class State>
Groups adam_groups(optim::Optimizer& optimizer, UpdateScaling scaling, const MomentScaling& past) {
  Groups groups;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::map<History, std::vector<at::Tensor>> alike;
    for (const at::Tensor& parameter : group.params()) {
      const State* state = find_state<State>(optimizer, parameter);
      const double updates = state == nullptr ? 0 : static_cast<double>(state->step());
      const double summed_gain = updates + past.surplus(parameter) + scaling.moment_gain;
      alike[{updates + 1, summed_gain}].push_back(parameter);
    }
    const auto& options = static_cast<const Options&>(group.options());
    for (auto& [history, parameters] : alike) {
      groups.emplace_back(std::move(parameters),
                          std::make_unique<Options>(adam_options(options, scaling, history)));
    }
  }
  return groups;
}

// RMSprop's momentum is a sum, not a mean, so a gradient that stands for several counts this often.
double momentum_weight(const optim::OptimizerParamGroup& group, double gain) {
  const double momentum = static_cast<const optim::RMSpropOptions&>(group.options()).momentum();
  return momentum == 1 ? gain : (1 - std::pow(momentum, gain)) / (1 - momentum);
}

// They leave each momentum divided by its weight.
Groups rmsprop_groups(optim::Optimizer& optimizer, UpdateScaling scaling) {
  Groups groups = optimizer.param_groups();
  for (optim::OptimizerParamGroup& group : groups) {
    const double weight = momentum_weight(group, scaling.moment_gain);
    auto& options = static_cast<optim::RMSpropOptions&>(group.options());
    options.lr(options.lr() * scaling.lr_factor * weight);
    options.alpha(std::pow(options.alpha(), scaling.moment_gain));
    options.momentum(std::pow(options.momentum(), scaling.moment_gain) / weight);
  }
  return groups;
}

void weigh_rmsprop_momenta(optim::Optimizer& optimizer, double gain) {
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::vector<at::Tensor> momenta;
    for (const at::Tensor& parameter : group.params()) {
      auto* state = find_state<optim::RMSpropParamState>(optimizer, parameter);
      if (parameter.grad().defined() && state != nullptr && state->momentum_buffer().defined()) {
        momenta.push_back(state->momentum_buffer());
      }
    }
    if (!momenta.empty()) at::_foreach_mul_(momenta, momentum_weight(group, gain));
  }
}

void step_with(optim::Optimizer& optimizer, Groups groups, const std::function<void()>& step) {
  optimizer.param_groups().swap(groups);
  const auto put_back = c10::make_scope_exit([&] { optimizer.param_groups().swap(groups); });
  step();
}

void step_at_scaled_rates(optim::Optimizer& optimizer, double lr_factor,
                          const std::function<void()>& step) {
  Groups& groups = optimizer.param_groups();
  std::vector<double> rates;
  for (optim::OptimizerParamGroup& group : groups) {
    group.options().set_lr(lr_factor * rates.emplace_back(group.options().get_lr()));
  }
  const auto put_back = c10::make_scope_exit([&] {
    for (std::size_t at = 0; at < rates.size(); ++at) groups[at].options().set_lr(rates[at]);
  });
  step();
}

template <class Kind>
bool is_a(const optim::Optimizer& optimizer) {
  return dynamic_cast<const Kind*>(&optimizer) != nullptr;
}

}  // namespace

void MomentScaling::step(optim::Optimizer& optimizer, UpdateScaling scaling,
                         const std::function<void()>& step) {
  // A trainer resets an optimizer by clearing its state.
  std::erase_if(surpluses_, [&](const auto& entry) { return optimizer.state().count(entry.first) == 0; });
  const bool plain = scaling.moment_gain == 1 && !has_surplus();
  if (!plain && is_a<optim::Adam>(optimizer)) {
    step_with(optimizer,
              adam_groups<optim::AdamOptions, optim::AdamParamState>(optimizer, scaling, *this),
              step);
  } else if (!plain && is_a<optim::AdamW>(optimizer)) {
    step_with(optimizer,
              adam_groups<optim::AdamWOptions, optim::AdamWParamState>(optimizer, scaling, *this),
              step);
  } else if (!plain && is_a<optim::RMSprop>(optimizer)) {
    step_with(optimizer, rmsprop_groups(optimizer, scaling), step);
    weigh_rmsprop_momenta(optimizer, scaling.moment_gain);
  } else {
    return step_at_scaled_rates(optimizer, scaling.lr_factor, step);
  }
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      set_surplus(parameter, surplus(parameter) + (scaling.moment_gain - 1));
    }
  }
}

double MomentScaling::surplus(const at::Tensor& parameter) const {
  const auto found = surpluses_.find(parameter.unsafeGetTensorImpl());
  return found == surpluses_.end() ? 0 : found->second;
}

void MomentScaling::set_surplus(const at::Tensor& parameter, double surplus) {
  if (surplus == 0) {
    surpluses_.erase(parameter.unsafeGetTensorImpl());
  } else {
    surpluses_[parameter.unsafeGetTensorImpl()] = surplus;
  }
}

}  // namespace limber
