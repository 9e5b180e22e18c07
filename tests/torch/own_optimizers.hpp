#pragma once

// Optimizers as trainers write them.

#include <torch/optim/serialize.h>

#include "models.hpp"

namespace limber::test {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

/// Without serialize().
struct RateOptions : optim::OptimizerCloneableOptions<RateOptions> {
  explicit RateOptions(double lr) : rate(lr) {}
  [[nodiscard]] double get_lr() const override { return rate; }
  void set_lr(double lr) override { rate = lr; }

  double rate;
};

/// Momentum that grows with the count of updates, all in its own members.
class InMembers : public optim::Optimizer {
 public:
  InMembers(const std::vector<Tensor>& parameters, double rate)
      : Optimizer(parameters, std::make_unique<RateOptions>(rate)) {
    for (const Tensor& parameter : parameters) velocities_.push_back(torch::zeros_like(parameter));
  }

  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    const double momentum = 1 - 5.0 / static_cast<double>(++updates_ + 5);
    for (std::size_t at = 0; at < velocities_.size(); ++at) {
      const Tensor& parameter = param_groups_[0].params()[at];
      parameter.sub_(velocities_[at].mul_(momentum).add_(parameter.grad()),
                     param_groups_[0].options().get_lr());
    }
    return {};
  }

  void save(OutputArchive& archive) const override {
    archive.write("updates", torch::tensor(updates_));
    optim::serialize(archive, "velocities", velocities_);
  }

  void load(InputArchive& archive) override {
    Tensor updates;
    archive.read("updates", updates);
    updates_ = updates.item<std::int64_t>();
    optim::serialize(archive, "velocities", velocities_);
  }

 private:
  std::int64_t updates_ = 0;
  std::vector<Tensor> velocities_;
};

struct UnsavedTrace : optim::OptimizerCloneableParamState<UnsavedTrace> {
  Tensor trace;
  std::int64_t updates = 0;
};

struct Trace : UnsavedTrace {
  void serialize(OutputArchive& archive) const override {
    archive.write("trace", trace);
    archive.write("updates", c10::IValue(updates));
  }

  void serialize(InputArchive& archive) override {
    c10::IValue count;
    archive.read("trace", trace);
    archive.read("updates", count);
    updates = count.toInt();
  }
};

/// The same with weight decay, all in state(), and with neither save nor load.
template <class Entry, class Options = RateOptions>
struct InState : optim::Optimizer {
  InState(const std::vector<Tensor>& parameters, double rate)
      : Optimizer(parameters, std::make_unique<Options>(rate)) {}

  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (auto& group : param_groups_) {
      for (const Tensor& parameter : group.params()) {
        if (!parameter.grad().defined()) continue;
        auto& any = state_[static_cast<void*>(parameter.unsafeGetTensorImpl())];
        if (!any) any = std::make_unique<Entry>();
        auto& entry = static_cast<Entry&>(*any);
        if (!entry.trace.defined()) entry.trace = torch::zeros_like(parameter);
        entry.trace.mul_(1 - 5.0 / static_cast<double>(++entry.updates + 5)).add_(parameter.grad());
        parameter.mul_(0.99).sub_(entry.trace, group.options().get_lr());
      }
    }
    return {};
  }
};

/// Saved as LibTorch's own are, with addresses.
struct LikeLibTorchs : InState<Trace, optim::SGDOptions> {
  using InState::InState;
  void save(OutputArchive& archive) const override {
    optim::serialize<Trace, optim::SGDOptions>(archive, *this);
  }
  void load(InputArchive& archive) override {
    optim::serialize<Trace, optim::SGDOptions>(archive, *this);
  }
};

/// Adam that waits out every third step.
struct LazyAdam : optim::Adam {
  using Adam::Adam;

  Tensor step(LossClosure closure) override {
    return ++calls % 3 == 0 ? Tensor() : Adam::step(closure);
  }

  void save(OutputArchive& archive) const override {
    Adam::save(archive);
    archive.write("calls", c10::IValue(calls));
  }

  void load(InputArchive& archive) override {
    Adam::load(archive);
    c10::IValue count;
    archive.read("calls", count);
    calls = count.toInt();
  }

  std::int64_t calls = 0;
};

/// Its save leaves out its entries, which cannot save themselves.
struct SavesACounter : InState<UnsavedTrace> {
  using InState::InState;
  void save(OutputArchive& archive) const override { archive.write("count", torch::tensor(1)); }
  void load(InputArchive& /*archive*/) override {}
};

/// Its save and load see to those entries.
struct SavesItsEntries : InState<UnsavedTrace> {
  using InState::InState;

  void save(OutputArchive& archive) const override {
    std::vector<Tensor> fields;
    for (const Tensor& parameter : param_groups_[0].params()) {
      if (state_.empty()) break;
      const auto& entry = static_cast<UnsavedTrace&>(*state_.at(parameter.unsafeGetTensorImpl()));
      fields.insert(fields.end(), {entry.trace, torch::tensor(entry.updates)});
    }
    optim::serialize(archive, "fields", std::as_const(fields));
  }

  void load(InputArchive& archive) override {
    std::vector<Tensor> fields;
    optim::serialize(archive, "fields", fields);
    for (std::size_t at = 0; at < fields.size(); at += 2) {
      auto entry = std::make_unique<UnsavedTrace>();
      entry->trace = fields[at];
      entry->updates = fields[at + 1].item<std::int64_t>();
      state_[param_groups_[0].params()[at / 2].unsafeGetTensorImpl()] = std::move(entry);
    }
  }
};

/// It inherits a save that knows nothing of its members.
struct Lookahead : optim::Adam {
  using Adam::Adam;
  std::vector<Tensor> slow_weights;
};

/// It lowers its own rate, and takes only sparse gradients.
struct ForTables : InState<Trace> {
  using InState::InState;

  Tensor step(LossClosure closure) override {
    auto& group = param_groups_[0];
    for (const Tensor& table : group.params())
      table.mutable_grad() = table.grad().coalesce().to_dense();
    InState::step(closure);
    group.options().set_lr(group.options().get_lr() * 0.9);
    return {};
  }
};

struct WithClosure : InMembers {
  using InMembers::InMembers;
  Tensor step(LossClosure closure) override { return closure(); }
};

/// It saves nothing, and its options have no rate.
struct Bare : optim::Optimizer {
  struct Options : optim::OptimizerCloneableOptions<Options> {};

  explicit Bare(const std::vector<Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<Options>()) {}

  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const Tensor& each : param_groups_[0].params()) each.sub_(each.grad(), 0.05);
    return {};
  }
};

}  // namespace limber::test
