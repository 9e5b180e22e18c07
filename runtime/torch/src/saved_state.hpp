#pragma once

#include <ATen/core/Tensor.h>

#include <iosfwd>
#include <string>
#include <utility>
#include <vector>

#include "limber/torch.hpp"
#include "moment_scaling.hpp"
#include "preconditioner.hpp"

namespace limber {

/// Every tensor of a module by name, and any parameter that only its optimizer has. A tied one
/// appears once.
class ModuleState {
 public:
  ModuleState(Job& job, const torch::nn::Module& module, const torch::optim::Optimizer& optimizer)
      : job_(job), module_(module), optimizer_(optimizer) {}

  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> tensors() const;
  /// The module's own, whether or not the optimizer has them.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  /// Those that are no parameters, and not empty.
  [[nodiscard]] std::vector<at::Tensor> buffers() const;

  void save(std::ostream& out) const;
  void load(std::istream& in);

 private:
  Job& job_;
  const torch::nn::Module& module_;
  const torch::optim::Optimizer& optimizer_;
};

/// An optimizer's learning rates, its state by parameter index, and its scheduler's count. Unlike
/// LibTorch's own archives, the format holds no address and does not change with its version.
class OptimizerState {
 public:
  /// Throws a UsageError for a kind of optimizer that it cannot save.
  OptimizerState(Job& job, torch::optim::Optimizer& optimizer,
                 torch::optim::LRScheduler* scheduler);

  /// Those that require a gradient now, each once.
  [[nodiscard]] std::vector<at::Tensor> trainable() const;
  void clear_gradients() const;
  /// `fuse` lets the result differ from LibTorch's own by rounding.
  void step(const UpdateScaling& scaling, bool fuse);

  [[nodiscard]] bool has_second_moment() const;
  /// Of the parameters that have been updated.
  [[nodiscard]] std::vector<SecondMoment> second_moments() const;

  void save(std::ostream& out) const;
  void load(std::istream& in);

 private:
  [[nodiscard]] std::string outline() const;

  Job& job_;
  torch::optim::Optimizer& optimizer_;
  torch::optim::LRScheduler* scheduler_;
  MomentScaling moment_scaling_;
};

}  // namespace limber
