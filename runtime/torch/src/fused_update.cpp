#include "fused_update.hpp"

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <map>
#include <unordered_set>

namespace limber {
namespace {

namespace optim = torch::optim;
using Tensors = std::vector<at::Tensor>;

// Parameters of one group that one launch can update, with a column for each field of their state.
struct Cohort {
  Tensors parameters;
  Tensors gradients;
  std::array<Tensors, 3> fields;

  void add(const at::Tensor& parameter, std::initializer_list<at::Tensor> state) {
    parameters.push_back(parameter);
    gradients.push_back(parameter.grad());
    auto* column = fields.data();
    for (const at::Tensor& field : state) {
      if (field.defined()) column->push_back(field);
      ++column;
    }
  }
};

// By element type, and by whatever of a parameter's history the update depends on.
using Cohorts = std::map<std::pair<at::ScalarType, std::int64_t>, Cohort>;

// The field, made as LibTorch's step makes it. Undefined unless the options want it.
at::Tensor field_of(at::Tensor& field, const at::Tensor& parameter, bool wanted = true) {
  if (!wanted) return {};
  if (!field.defined()) field = at::zeros_like(parameter, at::MemoryFormat::Preserve);
  return field;
}

template <class State>
State& state_of(optim::Optimizer& optimizer, const at::Tensor& parameter) {
  auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (!state) state = std::make_unique<State>();
  return static_cast<State&>(*state);
}

template <class Options, class State>
void step_adam(optim::Optimizer& optimizer, const Tensors& parameters, const Options& options) {
  Cohorts cohorts;
  for (const at::Tensor& parameter : parameters) {
    auto& state = state_of<State>(optimizer, parameter);
    cohorts[{parameter.scalar_type(), ++state.step()}].add(
        parameter, {field_of(state.exp_avg(), parameter), field_of(state.exp_avg_sq(), parameter),
                    field_of(state.max_exp_avg_sq(), parameter, options.amsgrad())});
  }
  const auto [beta1, beta2] = options.betas();
  for (const auto& [key, cohort] : cohorts) {
    const at::TensorOptions on_device = cohort.parameters.front().options().dtype(at::kFloat);
    const Tensors steps(cohort.parameters.size(), at::full({}, key.second, on_device));
    const auto update = [](const auto&... arguments) {
      if constexpr (std::same_as<Options, optim::AdamOptions>) {
        at::_fused_adam_(arguments...);
      } else {
        at::_fused_adamw_(arguments...);
      }
    };
    update(cohort.parameters, cohort.gradients, cohort.fields[0], cohort.fields[1],
           cohort.fields[2], steps, options.lr(), beta1, beta2, options.weight_decay(),
           options.eps(), options.amsgrad(), /*maximize=*/false);
  }
}

void step_sgd(optim::Optimizer& optimizer, const Tensors& parameters,
              const optim::SGDOptions& options) {
  Cohorts cohorts;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor momentum;
    bool first = false;
    if (options.momentum() != 0) {
      at::Tensor& buffer = state_of<optim::SGDParamState>(optimizer, parameter).momentum_buffer();
      first = !buffer.defined();
      momentum = field_of(buffer, parameter);
    }
    cohorts[{parameter.scalar_type(), first ? 1 : 0}].add(parameter, {momentum});
  }
  for (const auto& [key, cohort] : cohorts) {
    at::_fused_sgd_(cohort.parameters, cohort.gradients, cohort.fields[0], options.weight_decay(),
                    options.momentum(), options.lr(), options.dampening(), options.nesterov(),
                    /*maximize=*/false, /*is_first_step=*/key.second == 1);
  }
}

// LibTorch has no fused kernel for this one.
void step_rmsprop(optim::Optimizer& optimizer, const Tensors& parameters,
                  const optim::RMSpropOptions& options) {
  Cohorts cohorts;
  for (const at::Tensor& parameter : parameters) {
    auto& state = state_of<optim::RMSpropParamState>(optimizer, parameter);
    ++state.step();
    cohorts[{parameter.scalar_type(), 0}].add(
        parameter, {field_of(state.square_avg(), parameter),
                    field_of(state.grad_avg(), parameter, options.centered()),
                    field_of(state.momentum_buffer(), parameter, options.momentum() > 0)});
  }
  for (const auto& [key, cohort] : cohorts) {
    const auto& [squares, means, momenta] = cohort.fields;
    const Tensors gradients =
        options.weight_decay() == 0
            ? cohort.gradients
            : at::_foreach_add(cohort.gradients, cohort.parameters, options.weight_decay());
    at::_foreach_mul_(squares, options.alpha());
    at::_foreach_addcmul_(squares, gradients, gradients, 1 - options.alpha());
    Tensors spreads;
    if (options.centered()) {
      at::_foreach_mul_(means, options.alpha());
      at::_foreach_add_(means, gradients, 1 - options.alpha());
      spreads = at::_foreach_addcmul(squares, means, means, -1);
      at::_foreach_sqrt_(spreads);
    } else {
      spreads = at::_foreach_sqrt(squares);
    }
    at::_foreach_add_(spreads, options.eps());
    if (options.momentum() > 0) {
      at::_foreach_mul_(momenta, options.momentum());
      at::_foreach_addcdiv_(momenta, gradients, spreads);
      at::_foreach_add_(cohort.parameters, momenta, -options.lr());
    } else {
      at::_foreach_addcdiv_(cohort.parameters, gradients, spreads, -options.lr());
    }
  }
}

bool can_be_fused(const optim::Optimizer& optimizer) {
  std::unordered_set<const void*> seen;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;
      if (!seen.insert(parameter.unsafeGetTensorImpl()).second || gradient.is_sparse() ||
          !parameter.is_non_overlapping_and_dense() || gradient.strides() != parameter.strides()) {
        return false;
      }
    }
  }
  return true;
}

template <class Kind, class Options>
bool try_as(optim::Optimizer& optimizer,
            void (*step)(optim::Optimizer&, const Tensors&, const Options&)) {
  if (typeid(optimizer) != typeid(Kind) || !can_be_fused(optimizer)) return false;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    Tensors used;
    std::ranges::copy_if(group.params(), std::back_inserter(used),
                         [](const at::Tensor& parameter) { return parameter.grad().defined(); });
    step(optimizer, used, static_cast<const Options&>(group.options()));
  }
  return true;
}

}  // namespace

bool try_fused_step(optim::Optimizer& optimizer) {
  return try_as<optim::AdamW>(optimizer, step_adam<optim::AdamWOptions, optim::AdamWParamState>) ||
         try_as<optim::Adam>(optimizer, step_adam<optim::AdamOptions, optim::AdamParamState>) ||
         try_as<optim::SGD>(optimizer, step_sgd) || try_as<optim::RMSprop>(optimizer, step_rmsprop);
}

}  // namespace limber
