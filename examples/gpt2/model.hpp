#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "config.hpp"

namespace gpt2 {

/// GPT-2 with its language-model head. The parameters have their published names and shapes.
class Model : public torch::nn::Module {
 public:
  /// Leaves the weights unset: load them, or call randomize().
  explicit Model(const Config& config);

  /// Draws the weights from LibTorch's generator.
  void randomize();

  /// parameters(), but with a tied one listed once.
  [[nodiscard]] std::vector<torch::Tensor> distinct_parameters() const;

  /// From tokens of shape [N, T + 1] to the N * T float32 losses of predicting each next one.
  [[nodiscard]] torch::Tensor token_losses(const torch::Tensor& tokens) const;

 private:
  class Transformer;

  Config config_;
  std::shared_ptr<Transformer> transformer_;
  torch::Tensor head_;
};

}  // namespace gpt2
