#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <cereal/types/vector.hpp>

#include "corpus.hpp"

namespace char_lm {

/// Predicts a character from the few before it, through one hidden layer.
class Model {
 public:
  Model(std::size_t alphabet_size, std::uint64_t seed);

  [[nodiscard]] std::span<float> weights() { return weights_; }
  /// The loss, summed over the tokens.
  [[nodiscard]] double bits(std::span<const Line> lines) const;
  /// Returns bits(), and turns a `gradient` of zeros into that of the tokens' mean loss, in nats.
  double backward(std::span<const Line> lines, std::span<float> gradient) const;
  [[nodiscard]] Line sample(std::uint64_t seed) const;

  void serialize(auto& archive) { archive(weights_); }

 private:
  struct Activations;
  [[nodiscard]] Activations forward(const Line& line, std::size_t position) const;
  [[nodiscard]] std::size_t input_row(const Line& line, std::size_t position,
                                      std::size_t distance) const;

  std::size_t alphabet_size_;
  // Rows as wide as the hidden layer: first one for each character as the output, then one for each
  // character at each distance as an input.
  std::vector<float> weights_;
};

class Adam {
 public:
  explicit Adam(std::size_t size) : mean_(size), square_(size) {}

  /// As `limber::scaling::adam()` has it. `progress` is the sum of the earlier updates' gains.
  void update(std::span<float> weights, std::span<const float> gradient, double learning_rate,
              double gain, double progress);

  void serialize(auto& archive) { archive(unscaled_updates_, mean_, square_); }

 private:
  std::int64_t unscaled_updates_ = 0;  // in a checkpoint whose squares are of its own batch
  std::vector<float> mean_;
  std::vector<float> square_;
};

}  // namespace char_lm
