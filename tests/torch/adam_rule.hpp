#pragma once

// scaling::adam(), against its formulas in double precision.

#include <set>

#include "trainers.hpp"

namespace limber::test {

/// One parameter's updates, under the options that make_optimizer gives.
class AdamByFormula {
 public:
  AdamByFormula(std::string kind, const Tensor& parameter)
      : value(on_host(parameter)),
        kind_(std::move(kind)),
        rate_(parameter.dim() == 1 ? 2 * kRate : kRate) {}

  void update(const Tensor& gradient, double gain, double warmth) {
    if (!gradient.defined()) return;
    summed_gain_ += gain;
    const double rate = rate_ * warmth;
    kind_ == "RMSprop" ? rmsprop(on_host(gradient), rate / 4, gain)
                       : adam(on_host(gradient), rate, gain);
  }

  Tensor value;

 private:
  static Tensor on_host(const Tensor& tensor) { return tensor.detach().cpu().to(torch::kDouble); }
  static Tensor blend(const Tensor& old, const Tensor& now, double beta, double gain) {
    return old * std::pow(beta, gain) + now * (1 - std::pow(beta, gain));
  }

  void adam(Tensor gradient, double rate, double gain) {
    if (kind_ == "Adam") gradient = gradient + 0.1 * value;
    if (kind_ == "AdamW") value = value * std::pow(1 - rate * 0.01, gain);
    mean_ = blend(mean_, gradient, 0.9, gain);
    square_ = blend(square_, gradient.square(), 0.999, gain);
    peak_ = kind_ == "Adam" ? torch::maximum(peak_, square_) : square_;
    const Tensor spread = (peak_ / (1 - std::pow(0.999, summed_gain_))).sqrt() + 1e-4;
    value = value - rate * std::sqrt(gain) * mean_ / (1 - std::pow(0.9, summed_gain_)) / spread;
  }

  void rmsprop(const Tensor& gradient, double rate, double gain) {
    mean_ = blend(mean_, gradient, 0.99, gain);
    square_ = blend(square_, gradient.square(), 0.99, gain);
    const Tensor spread = (square_ - mean_.square()).sqrt() + 1e-4;
    momentum_ = blend(momentum_, gradient / spread / (1 - 0.5), 0.5, gain);
    value = value - rate * std::sqrt(gain) * momentum_;
  }

  std::string kind_;
  double rate_;
  double summed_gain_ = 0;
  Tensor mean_ = torch::zeros_like(value);
  Tensor square_ = mean_;
  Tensor peak_ = mean_;
  Tensor momentum_ = mean_;
};

/// Gains that vary and end below 1, a layer that only some steps use, and a warm-up.
inline void expect_adam_rule(Job& job) {
  for (const std::string kind : {"Adam", "AdamW", "RMSprop"}) {
    torch::manual_seed(0);
    Awkward net;
    const auto optimizer = make_optimizer(kind, net, kRate);
    const optim::OptimizerOptions& options = optimizer->param_groups()[1].options();
    const double rate = options.get_lr();
    TorchModel model(job, kind, net, *optimizer);
    const std::vector<Tensor> parameters = distinct_parameters(net);
    std::vector<AdamByFormula> formulas;
    formulas.reserve(parameters.size());
    for (const Tensor& parameter : parameters) formulas.emplace_back(kind, parameter);

    double warmth = 0;
    const auto warming = [&warmth, rule = scaling::adam()](const ScalingInput& input) {
      return warmth * rule(input);
    };
    TorchDataset data(Rows(kSamples).stacked());
    DataLoader train(job, kind, data,
                     {.batch_size = kBatch,
                      .max_local_batch_size = 5,
                      .reference_batch_size = 3,
                      .scaling = warming,
                      .shuffle = false});
    std::set<double> gains;
    for (auto& step : train) {
      const Tensor loss = torch::mse_loss(net.forward(step.batch().data), step.batch().target);
      if (!model.backward(step, loss)) continue;
      gains.insert(step.gain());
      for (std::size_t at = 0; at < parameters.size(); ++at) {
        formulas[at].update(parameters[at].grad(), step.gain(), warmth);
      }
      model.update(step);
      warmth = std::min(1.0, warmth + 0.25);
    }
    EXPECT_TRUE(gains.size() > 10 && *gains.begin() < 1 && *gains.rbegin() > 2) << kind;
    for (std::size_t at = 0; at < parameters.size(); ++at) {
      EXPECT_LT(distance(parameters[at], formulas[at].value), 2e-5) << kind << " " << at;
    }
    EXPECT_EQ(&optimizer->param_groups()[1].options(), &options);
    EXPECT_EQ(options.get_lr(), rate);
  }
}

}  // namespace limber::test
