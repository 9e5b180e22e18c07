#include "fashion_mnist/mlp.hpp"

// Eigen then keeps its packed blocks on the stack, rather than faulting in fresh pages each step.
#define EIGEN_STACK_ALLOCATION_LIMIT (2 << 20)
#include <Eigen/Core>
#include <cmath>
#include <memory>
#include <random>

namespace fashion {
namespace {

constexpr int kHidden = 256;
constexpr float kMomentum = 0.9F;
constexpr std::size_t kParameters = kHidden * (kPixels + 1) + kClasses * (kHidden + 1);

using Matrix = Eigen::Map<Eigen::MatrixXf>;
using Vector = Eigen::Map<Eigen::VectorXf>;

// The weights, or their gradient, as matrices.
struct Layers {
  explicit Layers(float* flat)
      : w1(flat, kHidden, kPixels),
        b1(w1.data() + w1.size(), kHidden),
        w2(b1.data() + b1.size(), kClasses, kHidden),
        b2(w2.data() + w2.size(), kClasses) {}

  Matrix w1;
  Vector b1;
  Matrix w2;
  Vector b2;
};

// One column a sample.
Eigen::Map<const Eigen::MatrixXf> inputs_of(const Batch& batch) {
  return {batch.pixels.data(), kPixels, std::ssize(batch.labels)};
}

// Eigen's sums depend on where a buffer starts, and a resumed run must give the same bits.
Matrix columns(std::vector<float>& scratch, int rows, const Batch& batch) {
  constexpr std::size_t kAlignment = 64;
  const std::size_t size = rows * batch.labels.size();
  if (scratch.size() < size + kAlignment) scratch.resize(size + kAlignment);
  void* start = scratch.data();
  std::size_t space = scratch.size() * sizeof(float);
  std::align(kAlignment, size * sizeof(float), start, space);
  return {static_cast<float*>(start), rows, std::ssize(batch.labels)};
}

}  // namespace

Mlp::Mlp(std::uint64_t seed) : weights_(kParameters) {
  std::mt19937_64 random(seed);
  const auto initialise = [&](Matrix& layer) {
    std::normal_distribution<float> normal(0, std::sqrt(2 / static_cast<float>(layer.cols())));
    for (float& weight : layer.reshaped()) weight = normal(random);
  };
  Layers layers(weights_.data());
  initialise(layers.w1);
  initialise(layers.w2);
}

std::uint64_t Mlp::hash() const {
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const std::byte byte : std::as_bytes(std::span(weights_))) {
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  }
  return hash;
}

void Mlp::forward(const Batch& batch) {
  const Layers layers(weights_.data());
  Matrix hidden = columns(hidden_, kHidden, batch);
  hidden.noalias() = layers.w1 * inputs_of(batch);
  hidden = (hidden.colwise() + layers.b1).cwiseMax(0);
  Matrix logits = columns(logits_, kClasses, batch);
  logits.noalias() = layers.w2 * hidden;
  logits.colwise() += layers.b2;
}

float Mlp::backward(const Batch& batch, std::span<float> gradient) {
  forward(batch);
  Matrix error = columns(logits_, kClasses, batch);
  float loss = 0;
  for (Eigen::Index i = 0; i < error.cols(); ++i) {
    auto scores = error.col(i).array();
    // The floor keeps the probabilities out of the slow subnormal range.
    scores = (scores - scores.maxCoeff()).max(-40).exp();
    scores /= scores.sum();
    loss -= std::log(scores[batch.labels[i]]);
    scores[batch.labels[i]] -= 1;
  }
  error /= static_cast<float>(error.cols());

  const Matrix hidden = columns(hidden_, kHidden, batch);
  Matrix hidden_error = columns(hidden_error_, kHidden, batch);
  hidden_error.noalias() = Layers(weights_.data()).w2.transpose() * error;
  for (Eigen::Index i = 0; i < hidden.size(); ++i) {
    hidden_error.data()[i] *= static_cast<float>(hidden.data()[i] > 0);
  }
  Layers slopes(gradient.data());
  slopes.w2.noalias() = error * hidden.transpose();
  slopes.b2 = error.rowwise().sum();
  slopes.w1.noalias() = hidden_error * inputs_of(batch).transpose();
  slopes.b1 = hidden_error.rowwise().sum();
  return loss / static_cast<float>(error.cols());
}

int Mlp::count_correct(const Batch& batch) {
  forward(batch);
  const Matrix logits = columns(logits_, kClasses, batch);
  int correct = 0;
  for (Eigen::Index i = 0; i < logits.cols(); ++i) {
    Eigen::Index guess = 0;
    logits.col(i).maxCoeff(&guess);
    correct += guess == batch.labels[i] ? 1 : 0;
  }
  return correct;
}

void Sgd::update(std::span<const float> gradient, double learning_rate) {
  // Too small to move a weight, but it keeps a dead unit's velocity from decaying to subnormals.
  constexpr float kFloor = 1e-30F;
  const auto rate = static_cast<float>(learning_rate);
  const std::span<float> weights = model_.weights();
  for (std::size_t i = 0; i < weights.size(); ++i) {
    velocity_[i] = kMomentum * velocity_[i] + (gradient[i] + kFloor);
    weights[i] -= rate * velocity_[i];
  }
}

}  // namespace fashion
