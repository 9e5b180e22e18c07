#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <string_view>
#include <tuple>

#include "preconditioner.hpp"

namespace limber::kinds {

namespace optim = torch::optim;

// What differs between LibTorch's optimizers: the fields of a parameter's state, in their saved
// order, and the second moment.
struct SgdKind {
  static constexpr std::string_view kName = "SGD";
  using Optimizer = optim::SGD;
  using State = optim::SGDParamState;
  static auto fields(State& state) { return std::tie(state.momentum_buffer()); }
};

template <class Class, class Options, class ParamState>
struct AdamLikeKind {
  static constexpr std::string_view kName =
      std::same_as<Options, optim::AdamOptions> ? "Adam" : "AdamW";
  using Optimizer = Class;
  using State = ParamState;
  static auto fields(State& state) {
    return std::tie(state.step(), state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq());
  }
  static SecondMoment moment(State& state, optim::OptimizerOptions& any) {
    const auto& options = static_cast<Options&>(any);
    return {
        .values = state.max_exp_avg_sq().defined() ? state.max_exp_avg_sq() : state.exp_avg_sq(),
        .updates = state.step(),
        .decay = get<1>(options.betas()),
        .epsilon = options.eps()};
  }
};

struct RmsPropKind {
  static constexpr std::string_view kName = "RMSprop";
  using Optimizer = optim::RMSprop;
  using State = optim::RMSpropParamState;
  static auto fields(State& state) {
    return std::tie(state.step(), state.square_avg(), state.momentum_buffer(), state.grad_avg());
  }
  static SecondMoment moment(State& state, optim::OptimizerOptions& any) {
    const auto& options = static_cast<optim::RMSpropOptions&>(any);
    return {.values = state.square_avg(),
            .updates = state.step(),
            .decay = options.alpha(),
            .epsilon = options.eps()};
  }
};

struct AdagradKind {
  static constexpr std::string_view kName = "Adagrad";
  using Optimizer = optim::Adagrad;
  using State = optim::AdagradParamState;
  static auto fields(State& state) { return std::tie(state.step(), state.sum()); }
};

template <class Kind>
concept HasSecondMoment = requires { &Kind::moment; };

/// Calls `action` with the kind that the optimizer is or derives from, if there is one.
template <class Action>
void with_kind_of(const optim::Optimizer& optimizer, const Action& action) {
  const auto try_as = [&]<class Kind>(Kind kind) {
    if (dynamic_cast<const Kind::Optimizer*>(&optimizer) != nullptr) action(kind);
  };
  try_as(SgdKind());
  try_as(AdamLikeKind<optim::Adam, optim::AdamOptions, optim::AdamParamState>());
  try_as(AdamLikeKind<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>());
  try_as(RmsPropKind());
  try_as(AdagradKind());
}

}  // namespace limber::kinds
