#pragma once

// scaling::adam(), against its formulas in double precision.

#include <set>
#include <sstream>

#include "device_trainers.hpp"
#include "trainers.hpp"

namespace limber::test {

/// One parameter's updates, under the options that make_optimizer gives.
class AdamByFormula {
 public:
  AdamByFormula(std::string kind, const Tensor& parameter)
      : value(on_host(parameter)),
        kind_(std::move(kind)),
        rate_(parameter.dim() == 1 ? 2 * kRate : kRate) {}

  void update(const Tensor& gradient, double gain, double scale, double warmth) {
    if (!gradient.defined()) return;
    summed_gain_ += gain;
    const double rate = rate_ * warmth;
    kind_ == "RMSprop" ? rmsprop(on_host(gradient), rate / 4, gain, scale)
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
    square_ = blend(square_, gain * gradient.square(), 0.999, gain);
    peak_ = kind_ == "Adam" ? torch::maximum(peak_, square_) : square_;
    const Tensor spread = (peak_ / (1 - std::pow(0.999, summed_gain_))).sqrt() + 1e-4;
    value = value - rate * gain * mean_ / (1 - std::pow(0.9, summed_gain_)) / spread;
  }

  void rmsprop(const Tensor& gradient, double rate, double gain, double scale) {
    // The variance is about a mean in which each gradient counts as its square does.
    total_ = blend(total_.defined() ? total_ : torch::full_like(value, std::max(scale, 1.0)),
                   torch::full_like(value, scale), 0.99, gain);
    mean_ = blend(mean_, scale * gradient, 0.99, gain);
    square_ = blend(square_, scale * gradient.square(), 0.99, gain);
    const Tensor spread = (square_ - mean_.square() / total_).sqrt() + 1e-4;
    momentum_ = blend(momentum_, gradient / spread / (1 - 0.5), 0.5, gain);
    value = value - rate * gain * momentum_;
  }

  std::string kind_;
  double rate_;
  double summed_gain_ = 0;
  Tensor mean_ = torch::zeros_like(value);
  Tensor square_ = mean_;
  Tensor peak_ = mean_;
  Tensor momentum_ = mean_;
  Tensor total_;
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
    double scale = 0;
    const auto warming = [&, rule = scaling::adam()](const ScalingInput& input) {
      scale = input.scale;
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
      EXPECT_GE(step.lr_factor(), 0);  // which calls the rule
      for (std::size_t at = 0; at < parameters.size(); ++at) {
        formulas[at].update(parameters[at].grad(), step.gain(), scale, warmth);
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

/// Two layers whose gradients do not depend on the weights: one is mostly noise, one mostly signal.
struct FixedGradients : nn::Module {
  FixedGradients() {
    for (const Tensor& parameter : parameters()) parameter.detach().zero_();
    placed(*this);
  }

  /// Returns the last step's gain, and the length of its update.
  std::pair<double, double> learn(Job& job, const std::string& name, optim::Optimizer& optimizer,
                                  const ScalingRule& rule, std::int64_t reference = 1) {
    TorchModel model(job, name, *this, optimizer);
    TorchDataset data(Rows(kSteps * kBatch).stacked());
    DataLoader loader(job, name, data,
                      {.batch_size = kBatch,
                       .max_local_batch_size = 6,
                       .reference_batch_size = reference,
                       .scaling = rule,
                       .shuffle = false});
    std::pair<double, double> last;
    for (auto& step : loader) {
      const Tensor inputs = step.batch().data;
      if (!model.backward(step, noisy(inputs).mean() + steady(inputs + 3).mean())) continue;
      const Tensor before = flatten(*this);
      model.update(step);
      last = {step.gain(), flatten(*this).sub(before).norm().item<double>()};
    }
    return last;
  }

  static constexpr std::int64_t kSteps = 160;
  nn::Linear noisy =
      register_module("noisy", nn::Linear(nn::LinearOptions(kFeatures, 7).bias(false)));
  nn::Linear steady = register_module("steady", nn::Linear(kFeatures, 1));
};

/// Takes up the rule half way, and may stop there, which saves the older of the two formats.
inline void train_into_the_rule(Job& job, bool stops) {
  FixedGradients net;
  optim::AdamW adam(net.parameters(), kRate);
  const auto late = [&](const ScalingInput& input) {
    constexpr std::int64_t kHalf = FixedGradients::kSteps / 2;
    if (stops && job.steps() == kHalf - 5) job.request_stop();
    return (job.steps() < kHalf ? scaling::adascale_sqrt() : scaling::adam())(input);
  };
  net.learn(job, "net", adam, late);
  job.log("hash {}", hash_of(flatten(net)));
}

/// As when a checkpoint from before the rule is resumed under it.
inline void expect_no_jump_on_taking_up_the_rule(Job& job) {
  const auto last_step = [&](const std::string& name, const ScalingRule& rule) {
    FixedGradients net;
    optim::Adam adam(net.parameters(), optim::AdamOptions(kRate).betas({0, 0.999}));
    return net.learn(job, name, adam, rule);
  };
  const auto [gain, length] = last_step("never", scaling::adascale_sqrt());
  const std::int64_t last = job.steps() + FixedGradients::kSteps - 1;
  const auto late = [&](const ScalingInput& input) {
    return (job.steps() < last ? scaling::adascale_sqrt() : scaling::adam())(input);
  };
  EXPECT_GT(gain, 3);
  EXPECT_NEAR(last_step("late", late).second / length, 1, 0.1);
}

/// Only a moment that forgets slowly is still biased, so a wrong correction favours one layer.
inline void expect_a_gain_that_ignores_the_moments_bias(Job& job) {
  const auto gain_under = [&](double steady_beta) {
    FixedGradients net;
    const auto group = [](const nn::Linear& layer, double beta) {
      auto options = std::make_unique<optim::AdamOptions>(kRate);
      options->betas({0.9, beta});
      return optim::OptimizerParamGroup(layer->parameters(), std::move(options));
    };
    optim::Adam adam({group(net.noisy, 0.9999), group(net.steady, steady_beta)});
    return net.learn(job, std::to_string(steady_beta), adam, scaling::adam()).first;
  };
  const double gain = gain_under(0.9999);
  EXPECT_GT(gain, 3);
  EXPECT_NEAR(gain_under(0.95) / gain, 1, 0.15);
}

/// Its decays to the power of the gain are next to nothing, and its variance would be too.
inline void expect_bounded_steps_of_a_forgetful_rmsprop(Job& job) {
  FixedGradients net;
  optim::RMSprop rmsprop(net.noisy->parameters(),
                         optim::RMSpropOptions(kRate).alpha(0.1).centered(true));
  const auto [gain, length] = net.learn(job, "net", rmsprop, scaling::adam());
  EXPECT_GT(gain, 3);
  EXPECT_LT(length, 10 * kRate * std::sqrt(gain * static_cast<double>(net.noisy->weight.numel())));
}

/// It divides by the spread of the reference batch's gradient, which four times the batch halves.
inline void expect_a_centered_rmsprop_to_keep_the_reference_spread(Job& job) {
  const auto length_for_a_gain_of_one = [&](std::int64_t reference) {
    FixedGradients net;
    // Only signal, so that the gain stays far below the scale.
    optim::RMSprop rmsprop({net.steady->weight},
                           optim::RMSpropOptions(kRate).alpha(0.9).centered(true));
    const auto [gain, length] =
        net.learn(job, std::to_string(reference), rmsprop, scaling::adam(), reference);
    EXPECT_LT(gain, 2);
    return length / gain;
  };
  EXPECT_NEAR(length_for_a_gain_of_one(kBatch / 4) / length_for_a_gain_of_one(kBatch), 0.5, 0.05);
}

/// The rule's options reach the kernels that update all parameters at once, and it reads no tensor.
inline void expect_the_rule_to_stay_on_the_device(Job& job) {
  for (const std::string kind : {"Adam", "AdamW", "RMSprop"}) {
    FixedGradients net;
    const auto optimizer = make_optimizer(kind, net, kRate);
    TorchModel model(job, kind, net, *optimizer);
    TorchDataset data(Rows(12 * kBatch).stacked());
    DataLoader train(job, kind, data,
                     {.batch_size = kBatch,
                      .max_local_batch_size = 6,
                      .reference_batch_size = 1,
                      .scaling = scaling::adam()});
    double gain = 0;
    std::string called;
    for (auto& step : train) {
      if (!model.backward(step, net.noisy(step.batch().data).mean())) continue;
      gain = step.gain();
      called = operations_of([&] { model.update(step); });
    }
    EXPECT_GT(gain, 2) << kind;
    EXPECT_NE(called.find(kind == "RMSprop" ? "_foreach_addcdiv_" : "_fused_adam"),
              std::string::npos);
    std::istringstream lines(called);
    for (std::string name; std::getline(lines, name);) {
      EXPECT_TRUE(name.starts_with("aten::_f") || name == "aten::full") << kind << ": " << name;
    }
  }
}

}  // namespace limber::test
