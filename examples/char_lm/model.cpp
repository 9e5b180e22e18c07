#include "model.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

namespace char_lm {
namespace {

constexpr std::size_t kContext = 5;  // characters
constexpr std::size_t kWidth = 48;   // of the hidden layer
constexpr std::size_t kLongestSample = 200;

template <class T>
std::span<T> row(std::span<T> matrix, std::size_t index) {
  return matrix.subspan(index * kWidth, kWidth);
}

void add_scaled(std::span<float> sum, float scale, std::span<const float> values) {
  for (std::size_t i = 0; i < kWidth; ++i) sum[i] += scale * values[i];
}

std::size_t token_at(const Line& line, std::size_t position) {
  return static_cast<std::size_t>(line[position]);
}

}  // namespace

struct Model::Activations {
  std::array<float, kWidth> hidden{};
  std::vector<float> probabilities;
};

Model::Model(std::size_t alphabet_size, std::uint64_t seed)
    : alphabet_size_(alphabet_size), weights_((1 + kContext) * alphabet_size * kWidth) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, 0.1F);
  for (float& weight : weights_) weight = normal(random);
}

std::size_t Model::input_row(const Line& line, std::size_t position, std::size_t distance) const {
  return distance * alphabet_size_ +
         (distance <= position ? token_at(line, position - distance) : kEndOfLine);
}

Model::Activations Model::forward(const Line& line, std::size_t position) const {
  const std::span weights(weights_);
  Activations result;
  auto& [hidden, probabilities] = result;
  for (std::size_t distance = 1; distance <= kContext; ++distance)
    add_scaled(hidden, 1, row(weights, input_row(line, position, distance)));
  for (float& unit : hidden) unit = std::tanh(unit);

  probabilities.resize(alphabet_size_);
  for (std::size_t token = 0; token < alphabet_size_; ++token) {
    probabilities[token] =
        std::transform_reduce(hidden.begin(), hidden.end(), row(weights, token).begin(), 0.0F);
  }
  const float largest = std::ranges::max(probabilities);
  for (float& value : probabilities) value = std::exp(value - largest);
  const float sum = std::reduce(probabilities.begin(), probabilities.end());
  for (float& value : probabilities) value /= sum;
  return result;
}

double Model::bits(std::span<const Line> lines) const {
  double loss = 0;
  for (const Line& line : lines) {
    for (std::size_t position = 0; position < line.size(); ++position) {
      loss -= std::log2(forward(line, position).probabilities[token_at(line, position)]);
    }
  }
  return loss;
}

double Model::backward(std::span<const Line> lines, std::span<float> gradient) const {
  double loss = 0;
  for (const Line& line : lines) {
    for (std::size_t position = 0; position < line.size(); ++position) {
      auto [hidden, error] = forward(line, position);
      loss -= std::log2(error[token_at(line, position)]);
      error[token_at(line, position)] -= 1;

      std::array<float, kWidth> hidden_error{};
      for (std::size_t token = 0; token < alphabet_size_; ++token) {
        add_scaled(row(gradient, token), error[token], hidden);
        add_scaled(hidden_error, error[token], row(std::span(weights_), token));
      }
      for (std::size_t i = 0; i < kWidth; ++i) hidden_error[i] *= 1 - hidden[i] * hidden[i];
      for (std::size_t distance = 1; distance <= kContext; ++distance)
        add_scaled(row(gradient, input_row(line, position, distance)), 1, hidden_error);
    }
  }
  const auto tokens = static_cast<float>(count_tokens(lines));
  for (float& value : gradient) value /= tokens;
  return loss;
}

Line Model::sample(std::uint64_t seed) const {
  std::mt19937_64 random(seed);
  Line line;
  do {
    const auto probabilities = forward(line, line.size()).probabilities;
    line.push_back(std::discrete_distribution(probabilities.begin(), probabilities.end())(random));
  } while (line.back() != kEndOfLine && line.size() < kLongestSample);
  return line;
}

void Adam::update(std::span<float> weights, std::span<const float> gradient, double learning_rate,
                  double gain, double progress) {
  constexpr double kBeta1 = 0.9;
  constexpr double kBeta2 = 0.99;
  constexpr float kEpsilon = 1e-8F;
  const auto beta1 = static_cast<float>(std::pow(kBeta1, gain));
  const auto beta2 = static_cast<float>(std::pow(kBeta2, gain));
  const double summed_gain = progress + gain;
  const double unbiased =
      std::sqrt(1 - std::pow(kBeta2, summed_gain)) / (1 - std::pow(kBeta1, summed_gain));
  const auto rate = static_cast<float>(learning_rate * std::sqrt(gain) * unbiased);
  const auto to_reference = static_cast<float>(gain);
  if (std::exchange(unscaled_updates_, 0) > 0) {
    for (float& square : square_) square *= to_reference;
  }
  for (std::size_t i = 0; i < weights.size(); ++i) {
    mean_[i] = std::lerp(gradient[i], mean_[i], beta1);
    square_[i] = std::lerp(to_reference * gradient[i] * gradient[i], square_[i], beta2);
    weights[i] -= rate * mean_[i] / (std::sqrt(square_[i]) + kEpsilon);
  }
}

}  // namespace char_lm
