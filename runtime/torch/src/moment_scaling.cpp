#include "moment_scaling.hpp"

#include <ATen/ops/_foreach_mul.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

namespace limber {
namespace {

namespace optim = torch::optim;
using Groups = std::vector<optim::OptimizerParamGroup>;
using Tensors = std::vector<at::Tensor>;

// Parameters of one group whose histories agree, so that one set of options updates them all.
struct Cohort {
  std::int64_t updates = 0;  // with the coming one
  MomentHistory history;

  friend auto operator<=>(const Cohort&, const Cohort&) = default;
};

// How an optimizer's own step comes to follow the rule, for one cohort.
template <class Options>
struct Plan {
  Options options;
  double scale = 1;  // of the second moment, afterwards
  // For the one field of the state that no option can put right.
  double factor_before = 1;
  double factor_after = 1;
};

// The rule wants v = decay·v + (1 − decay)·factor·g², but an optimizer's two weights sum to 1.
// Keeping the excess in the scale spares a pass over v.
struct SquareUpdate {
  SquareUpdate(double decay, double factor, double old_scale)
      : scale(std::lerp(factor, old_scale, decay)), beta(decay * (old_scale / scale)) {}

  double scale;
  double beta;
};

template <class OptionsType, class StateType>
struct AdamKind {
  using Options = OptionsType;
  using State = StateType;

  static at::Tensor rescaled_field(State& state) { return state.max_exp_avg_sq(); }

  static double to_reference(const Options& /*options*/, const UpdateScaling& scaling) {
    return scaling.gain;
  }

  static Plan<Options> plan(Options options, const UpdateScaling& scaling, Cohort cohort) {
    const double gain = scaling.gain;
    const auto [beta1, beta2] = options.betas();
    const SquareUpdate square(std::pow(beta2, gain), gain, cohort.history.scale);
    const auto updates = static_cast<double>(cohort.updates);
    const double summed_gain = updates + cohort.history.surplus + (gain - 1);
    // LibTorch corrects a moment's bias as if every update had used this one's beta.
    const auto miscorrection = [&](double lent, double own) {
      return (1 - std::pow(lent, updates)) / (1 - std::pow(own, summed_gain));
    };
    const double lent_beta1 = std::pow(beta1, gain);
    const double root = std::sqrt(square.scale * miscorrection(square.beta, beta2));
    const double rate = options.lr() * scaling.lr_factor / std::sqrt(gain);  // the reference's
    options.betas({lent_beta1, square.beta});
    options.lr(rate * gain * miscorrection(lent_beta1, beta1) / root);
    options.eps(options.eps() / root);
    if (std::same_as<Options, optim::AdamWOptions> && rate > 0) {
      const double shrinkage = std::min(1.0, rate * options.weight_decay());
      options.weight_decay(-std::expm1(gain * std::log1p(-shrinkage)) / options.lr());
    }
    return {.options = options,
            .scale = square.scale,
            .factor_before = cohort.history.scale / square.scale};
  }
};

struct RmsPropKind {
  using Options = optim::RMSpropOptions;
  using State = optim::RMSpropParamState;

  // A variance about a mean that forgets faster is mostly that of one gradient, which is zero.
  static constexpr double kLeastCenteredDecay = 0.5;

  static at::Tensor rescaled_field(State& state) { return state.momentum_buffer(); }

  // A batch divides the mean square by its gain, but the variance by its size.
  static double to_reference(const Options& options, const UpdateScaling& scaling) {
    return options.centered() ? scaling.scale : scaling.gain;
  }

  static Plan<Options> plan(Options options, const UpdateScaling& scaling, Cohort cohort) {
    const double gain = scaling.gain;
    const double least = options.centered() ? std::min(options.alpha(), kLeastCenteredDecay) : 0;
    const SquareUpdate square(std::max(std::pow(options.alpha(), gain), least),
                              to_reference(options, scaling), cohort.history.scale);
    const double root = std::sqrt(square.scale);
    // The momentum is a sum, not a mean, so a gradient that stands for several counts this often.
    const double momentum = options.momentum();
    const double count = momentum == 1 ? gain : (1 - std::pow(momentum, gain)) / (1 - momentum);
    const double weight = count / root;
    options.lr(options.lr() * scaling.lr_factor * std::sqrt(gain) * weight);
    options.alpha(square.beta);
    options.eps(options.eps() / root);
    if (momentum > 0) {  // at zero LibTorch would leave the buffer out
      options.momentum(
          std::max(std::pow(momentum, gain) / weight, std::numeric_limits<double>::min()));
    }
    return {.options = options, .scale = square.scale, .factor_after = weight};
  }
};

template <class Kind>
void rescale(optim::Optimizer& optimizer, const Tensors& parameters, double factor) {
  if (factor == 1) return;
  Tensors fields;
  for (const at::Tensor& parameter : parameters) {
    auto* state = find_state<typename Kind::State>(optimizer, parameter);
    if (state != nullptr && Kind::rescaled_field(*state).defined()) {
      fields.push_back(Kind::rescaled_field(*state));
    }
  }
  if (!fields.empty()) at::_foreach_mul_(fields, factor);
}

void step_with(optim::Optimizer& optimizer, Groups& groups, const std::function<void()>& step) {
  optimizer.param_groups().swap(groups);
  const auto put_back = c10::make_scope_exit([&] { optimizer.param_groups().swap(groups); });
  step();
}

void step_at_scaled_rates(optim::Optimizer& optimizer, double lr_factor,
                          const std::function<void()>& step) {
  if (lr_factor == 1) return step();
  Groups& groups = optimizer.param_groups();
  std::vector<double> rates;
  for (optim::OptimizerParamGroup& group : groups) {
    group.options().set_lr(lr_factor * rates.emplace_back(group.options().get_lr()));
  }
  const auto put_back = c10::make_scope_exit([&] {
    for (std::size_t at = 0; at < rates.size(); ++at) {
      // An optimizer may set its own rate.
      const double now = groups[at].options().get_lr();
      groups[at].options().set_lr(now == lr_factor * rates[at] || lr_factor == 0 ? rates[at]
                                                                                 : now / lr_factor);
    }
  });
  step();
}

template <class Kind>
bool is_a(const optim::Optimizer& optimizer) {
  return dynamic_cast<const Kind*>(&optimizer) != nullptr;
}

}  // namespace

template <class Kind>
void MomentScaling::step_as(optim::Optimizer& optimizer, const UpdateScaling& scaling,
                            const std::function<void()>& step) {
  using Options = typename Kind::Options;
  const double gain = scaling.gain;
  Groups groups;
  std::vector<std::pair<MomentHistory, double>> outcomes;  // by group, with the factor afterwards
  bool plain = gain == 1;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Options&>(group.options());
    // Moments from before the rule applied are taken to be of this batch, unless it is a short one.
    const MomentHistory assumed{.scale = std::max(Kind::to_reference(options, scaling), 1.0)};
    std::map<Cohort, Tensors> cohorts;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      const auto* state = find_state<typename Kind::State>(optimizer, parameter);
      const std::int64_t updates = state == nullptr ? 0 : state->step();
      cohorts[{updates + 1, history(parameter).value_or(assumed)}].push_back(parameter);
    }
    for (auto& [cohort, parameters] : cohorts) {
      const Plan<Options> plan = Kind::plan(options, scaling, cohort);
      plain = plain && cohort.history == MomentHistory();
      rescale<Kind>(optimizer, parameters, plan.factor_before);
      groups.emplace_back(std::move(parameters), std::make_unique<Options>(plan.options));
      outcomes.push_back({{cohort.history.surplus + (gain - 1), plan.scale}, plan.factor_after});
    }
  }
  plain ? step_at_scaled_rates(optimizer, scaling.lr_factor, step)
        : step_with(optimizer, groups, step);
  for (std::size_t at = 0; at < groups.size(); ++at) {
    const auto& [history, factor] = outcomes[at];
    rescale<Kind>(optimizer, groups[at].params(), factor);
    for (const at::Tensor& parameter : groups[at].params()) restore(parameter, history);
  }
}

void MomentScaling::step(optim::Optimizer& optimizer, const UpdateScaling& scaling,
                         const std::function<void()>& step) {
  const bool applies = scaling.scales_moments;
  // A trainer resets an optimizer by clearing its state.
  std::erase_if(histories_, [&](const auto& entry) {
    return !applies || optimizer.state().count(entry.first) == 0;
  });
  if (applies && is_a<optim::Adam>(optimizer)) {
    step_as<AdamKind<optim::AdamOptions, optim::AdamParamState>>(optimizer, scaling, step);
  } else if (applies && is_a<optim::AdamW>(optimizer)) {
    step_as<AdamKind<optim::AdamWOptions, optim::AdamWParamState>>(optimizer, scaling, step);
  } else if (applies && is_a<optim::RMSprop>(optimizer)) {
    step_as<RmsPropKind>(optimizer, scaling, step);
  } else {
    step_at_scaled_rates(optimizer, scaling.lr_factor, step);
  }
}

std::optional<MomentHistory> MomentScaling::history(const at::Tensor& parameter) const {
  const auto found = histories_.find(parameter.unsafeGetTensorImpl());
  return found == histories_.end() ? std::nullopt : std::optional(found->second);
}

void MomentScaling::restore(const at::Tensor& parameter, MomentHistory history) {
  histories_[parameter.unsafeGetTensorImpl()] = history;
}

}  // namespace limber
