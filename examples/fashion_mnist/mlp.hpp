#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fashion_mnist/images.hpp"

namespace fashion {

/// A 784-256-10 perceptron with ReLU and a cross-entropy loss. Its parameters are one flat vector.
class Mlp {
 public:
  explicit Mlp(std::uint64_t seed);

  [[nodiscard]] std::size_t size() const { return weights_.size(); }
  [[nodiscard]] std::span<float> weights() { return weights_; }
  [[nodiscard]] std::uint64_t hash() const;

  /// Overwrites `gradient` with that of the batch's mean loss, and returns that loss.
  float backward(const Batch& batch, std::span<float> gradient);
  [[nodiscard]] int count_correct(const Batch& batch);

  template <class Archive>
  void serialize(Archive& archive) {
    archive(weights_);
  }

 private:
  void forward(const Batch& batch);

  std::vector<float> weights_;
  std::vector<float> hidden_;  // these three are scratch space
  std::vector<float> hidden_error_;
  std::vector<float> logits_;
};

/// Stochastic gradient descent with momentum.
class Sgd {
 public:
  explicit Sgd(Mlp& model) : model_(model), velocity_(model.size()) {}

  void update(std::span<const float> gradient, double learning_rate);

  template <class Archive>
  void serialize(Archive& archive) {
    archive(velocity_);
  }

 private:
  Mlp& model_;
  std::vector<float> velocity_;
};

}  // namespace fashion
