#pragma once

#include <ATen/ops/full_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/lbfgs.h>

#include <unordered_map>
#include <vector>

#include "fused_update.hpp"
#include "optimizer_kinds.hpp"
#include "table_gradient.hpp"
#include "tensors.hpp"

namespace limber {

/// What a parameter's gradients have been so far.
enum class GradientForm : std::uint8_t {
  kUnknown,  ///< And so reduced as a dense one.
  kSparse,
  kMixed,  ///< It was taken for sparse once, and stays dense from now on.
};

/// Takes an optimizer's steps, and knows what it needs of its gradients.
class OptimizerDriver {
 public:
  /// Throws a UsageError for one that cannot work with one gradient a step.
  OptimizerDriver(Job& job, std::string model, torch::optim::Optimizer& optimizer)
      : runtime_(job), model_(std::move(model)), optimizer_(optimizer) {
    if (is_a<torch::optim::LBFGS>()) refuse_closure();
    kinds::with_kind_of(optimizer, [this]<class Kind>(Kind /*kind*/) {
      is_subclass_ = typeid(optimizer_) != typeid(typename Kind::Optimizer);
      has_second_moment_ = kinds::HasSecondMoment<Kind>;
    });
  }

  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] MomentScaling& moment_scaling() { return moment_scaling_; }
  /// Whether its class is the trainer's own.
  [[nodiscard]] bool is_subclass() const { return is_subclass_; }
  [[nodiscard]] bool has_second_moment() const { return has_second_moment_; }

  struct Trainable {
    std::vector<at::Tensor> dense;
    std::vector<at::Tensor> sparse;
  };

  /// The parameters that require a gradient now, each once, by how it is to be reduced.
  [[nodiscard]] Trainable trainable() const {
    Trainable found;
    Sieve sieve;
    for (const auto& group : optimizer_.param_groups()) {
      const bool may_be_sparse = !forms_.empty() && takes_sparse(group);
      for (const at::Tensor& parameter : group.params()) {
        if (!parameter.requires_grad() || !sieve.admits(parameter)) continue;
        const bool sparse =
            may_be_sparse && parameter.is_cpu() && form_of(parameter) == GradientForm::kSparse;
        (sparse ? found.sparse : found.dense).push_back(parameter);
      }
    }
    return found;
  }

  [[nodiscard]] GradientForm form_of(const at::Tensor& parameter) const {
    const auto found = forms_.find(parameter.unsafeGetTensorImpl());
    return found == forms_.end() ? GradientForm::kUnknown : found->second;
  }

  void set_form(const at::Tensor& parameter, GradientForm form) {
    if (form != GradientForm::kUnknown) forms_[parameter.unsafeGetTensorImpl()] = form;
  }

  void clear_gradients() const {
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) parameter.mutable_grad().reset();
    }
  }

  /// `fuse` lets the result differ from LibTorch's own by rounding.
  void step(UpdateScaling scaling, bool fuse) {
    const PlainArithmetic plain;
    // Only the optimizer sees a sparse gradient.
    std::vector<std::pair<at::Tensor, at::Tensor>> dense;
    const auto put_back = c10::make_scope_exit([&] {
      for (const auto& [table, gradient] : dense) table.mutable_grad() = gradient;
    });
    if (!forms_.empty()) {
      for (const at::Tensor& table : trainable().sparse) {
        if (!table.grad().defined() || table.grad().is_sparse()) continue;
        dense.emplace_back(table, table.grad());
        table.mutable_grad() = TableGradient::to_sparse(table.grad());
      }
      match_layouts();
    }
    if (is_a<torch::optim::Adagrad>()) start_late_sums();
    if (is_subclass_ && !has_rates(scaling.lr_factor)) scaling.lr_factor = 1;
    moment_scaling_.step(optimizer_, scaling, [&] {
      try {
        if (!fuse || !try_fused_step(optimizer_)) optimizer_.step();
      } catch (const std::bad_function_call&) {
        refuse_closure();
      }
    });
  }

  /// Of the parameters that have been updated.
  [[nodiscard]] std::vector<SecondMoment> second_moments() const {
    std::vector<SecondMoment> moments;
    kinds::with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
      if constexpr (kinds::HasSecondMoment<Kind>) {
        for (auto& group : optimizer_.param_groups()) {
          for (const at::Tensor& parameter : group.params()) {
            auto* state = find_state<typename Kind::State>(optimizer_, parameter);
            if (state == nullptr) continue;
            SecondMoment& moment = moments.emplace_back(Kind::moment(*state, group.options()));
            moment.parameter = parameter;
            moment.history = moment_scaling_.history(parameter).value_or(MomentHistory());
          }
        }
      }
    });
    return moments;
  }

 private:
  // Momentum becomes dense once it covers one row in this many, since it never loses a row.
  static constexpr std::int64_t kDenseFromOneIn = 8;

  template <class Kind>
  [[nodiscard]] bool is_a() const {
    return dynamic_cast<const Kind*>(&optimizer_) != nullptr;
  }

  [[noreturn]] void refuse_closure() const {
    throw UsageError(fmt::format(
        "model \"{}\" cannot use {}, whose step computes the loss again through a closure, while a "
        "job's step reduces one gradient. Train with an optimizer such as Adam; to finish with "
        "this one, run it after the loop, without a TorchModel, on the same data on every rank",
        model_, c10::demangle(typeid(optimizer_).name())));
  }

  // An optimizer that is all the trainer's own gets what a plain loop would give it.
  [[nodiscard]] bool takes_sparse(const torch::optim::OptimizerParamGroup& group) const {
    if (is_a<torch::optim::SGD>()) {
      return !is_subclass_ &&
             static_cast<const torch::optim::SGDOptions&>(group.options()).weight_decay() == 0;
    }
    if (is_a<torch::optim::Adagrad>()) {
      return static_cast<const torch::optim::AdagradOptions&>(group.options()).weight_decay() == 0;
    }
    return !has_second_moment_;
  }

  // SGD's momentum is sparse if its first gradient was, and nothing dense can be added to that.
  void match_layouts() const {
    for (const auto& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        at::Tensor& gradient = parameter.mutable_grad();
        if (!gradient.defined()) continue;
        const auto densify = [&](at::Tensor& tensor) {
          if (tensor.is_sparse()) tensor = at::empty_like(parameter).zero_().add_(tensor);
        };
        if (gradient.is_sparse() && !takes_sparse(group)) densify(gradient);
        auto* state = is_a<torch::optim::SGD>()
                          ? find_state<torch::optim::SGDParamState>(optimizer_, parameter)
                          : nullptr;
        if (state == nullptr) continue;
        at::Tensor& momentum = state->momentum_buffer();
        if (momentum.is_sparse() &&
            (!gradient.is_sparse() || momentum._nnz() > parameter.size(0) / kDenseFromOneIn)) {
          densify(momentum);
        }
        const auto& options = static_cast<const torch::optim::SGDOptions&>(group.options());
        if (!momentum.is_sparse() && options.nesterov()) densify(gradient);
      }
    }
  }

  // LibTorch's Adagrad makes them only for the groups that it was constructed with.
  void start_late_sums() const {
    for (const auto& group : optimizer_.param_groups()) {
      const auto& options = static_cast<const torch::optim::AdagradOptions&>(group.options());
      for (const at::Tensor& parameter : group.params()) {
        auto& entry = optimizer_.state()[parameter.unsafeGetTensorImpl()];
        if (entry) continue;
        auto state = std::make_unique<torch::optim::AdagradParamState>();
        state->sum(at::full_like(parameter, options.initial_accumulator_value()));
        entry = std::move(state);
      }
    }
  }

  bool has_rates(double lr_factor) {
    if (lr_factor == 1 || optimizer_.param_groups().empty()) return true;
    if (lacks_rates_) return false;
    if (rate_of(optimizer_.param_groups().front().options())) return true;
    lacks_rates_ = true;
    runtime_.job_log().warn(
        "model \"{}\": step.lr_factor() is {}, but cannot be applied; override get_lr and set_lr "
        "in the optimizer's options",
        model_, lr_factor);
    return false;
  }

  JobView runtime_;
  std::string model_;
  torch::optim::Optimizer& optimizer_;
  MomentScaling moment_scaling_;
  std::unordered_map<const void*, GradientForm> forms_;  // by parameter
  bool is_subclass_ = true;
  bool has_second_moment_ = false;
  bool lacks_rates_ = false;
};

}  // namespace limber
