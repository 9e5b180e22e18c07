#pragma once

#include <ATen/core/Tensor.h>

#include <iosfwd>
#include <string>
#include <utility>
#include <vector>

#include "limber/torch.hpp"
#include "tensors.hpp"

namespace limber {

/// Every tensor of a module by name, and any parameter that only its optimizer has. A tied one
/// appears once.
class ModuleState {
 public:
  /// Of an Embedding or an EmbeddingBag.
  struct Table {
    at::Tensor weight;
    bool sparse = false;
    bool renormed = false;  ///< By the forward pass, to its max_norm.
  };

  ModuleState(Job& job, const torch::nn::Module& module, const torch::optim::Optimizer& optimizer)
      : job_(job), module_(module), optimizer_(optimizer) {}

  [[nodiscard]] NamedTensors tensors() const;
  /// One of the module's own, under any of its names; or undefined.
  [[nodiscard]] at::Tensor find(const std::string& name) const;
  /// The module's own, whether or not the optimizer has them.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  /// Those that are no parameters.
  [[nodiscard]] std::vector<at::Tensor> buffers() const;
  [[nodiscard]] std::vector<Table> tables() const;

  /// Restores the parameters that only the optimizer has, and that it has got since load().
  void restore_added();
  /// No more will be added.
  void stop_awaiting() { awaited_.clear(); }

  void save(std::ostream& out) const;
  void load(std::istream& in);

 private:
  Job& job_;
  const torch::nn::Module& module_;
  const torch::optim::Optimizer& optimizer_;
  std::vector<std::pair<std::string, std::string>> awaited_;  // their labels and bytes
};

}  // namespace limber
