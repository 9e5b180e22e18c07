#pragma once

// A regression that is trained both by a job and by a plain loop, with whatever a test changes.

#include <torch/nn/modules/container/functional.h>

#include "fixture.hpp"
#include "trainers.hpp"

namespace limber::test {

struct Recipe {
  static constexpr int kEpochs = 4;
  static constexpr std::int64_t kStepsPerEpoch = 4;

  Recipe() {
    net->push_back("backbone", backbone);
    net->push_back("tanh", nn::Tanh());
    net->push_back("head", head);
    placed(*net);
  }

  template <class Optimizer, class... Arguments>
  void use(Arguments&&... arguments) {
    optimizer = std::make_unique<Optimizer>(std::forward<Arguments>(arguments)...);
  }

  void thaw(bool on) const {
    for (const Tensor& parameter : backbone->parameters()) parameter.requires_grad_(on);
  }

  [[nodiscard]] Tensor loss(const Tensor& inputs, const Tensor& targets) const {
    const auto type = head->weight.scalar_type();
    return torch::mse_loss(forward(inputs.to(type)), targets.to(type));
  }

  [[nodiscard]] Tensor weights() const {
    const Tensor all = flatten(*net).to(at::kDouble);
    return loose.defined() ? torch::cat({all, loose.detach().cpu()}) : all;
  }

  nn::Linear backbone{kFeatures, 6};
  nn::Linear head{6, 2};
  nn::Sequential net;
  Tensor loose;  ///< A parameter that the module does not have.
  std::unique_ptr<optim::Optimizer> optimizer;
  TorchOptions options;
  std::function<Tensor(const Tensor&)> forward = [this](const Tensor& inputs) {
    return net->forward(inputs);
  };
  /// After the TorchModel has been made.
  std::function<void()> set_up = [] {};
  std::function<void(int)> begin_epoch = [](int /*epoch*/) {};
  std::function<void(std::int64_t)> before_forward = [](std::int64_t /*step*/) {};
  std::function<void(std::int64_t)> before_update = [](std::int64_t /*step*/) {};
  /// Stands for job.once in the plain loop.
  std::function<void(const std::function<void()>&)> once = [](const auto& action) { action(); };
  bool is_plain = true;
  double tolerance = 1e-5;  ///< From the plain loop.
};

using Variation = std::function<void(Recipe&)>;

inline void use_sgd(Recipe& recipe, const nn::Module& module, double rate = 0.05) {
  recipe.use<optim::SGD>(module.parameters(), optim::SGDOptions(rate).momentum(0.5));
}

inline void add_backbone(Recipe& recipe) {
  recipe.optimizer->add_param_group(
      {recipe.backbone->parameters(),
       std::make_unique<optim::SGDOptions>(optim::SGDOptions(0.02).momentum(0.8))});
}

inline std::size_t groups_of(const Recipe& recipe) {
  return recipe.optimizer->param_groups().size();
}

inline optim::OptimizerOptions& options_of(const Recipe& recipe, std::size_t group = 0) {
  return recipe.optimizer->param_groups().at(group).options();
}

inline Tensor plain_weights(const Variation& vary) {
  torch::manual_seed(0);
  Recipe recipe;
  vary(recipe);
  recipe.set_up();
  const Rows rows(Recipe::kStepsPerEpoch * kBatch);
  std::int64_t number = 0;
  for (int epoch = 0; epoch < Recipe::kEpochs; ++epoch) {
    recipe.begin_epoch(epoch);
    for (std::int64_t at = 0; at < rows.inputs.size(0); at += kBatch) {
      recipe.before_forward(++number);
      recipe.net->zero_grad();
      recipe.optimizer->zero_grad();
      recipe.loss(rows.inputs.narrow(0, at, kBatch), rows.targets.narrow(0, at, kBatch)).backward();
      recipe.before_update(number);
      recipe.optimizer->step();
    }
  }
  return recipe.weights();
}

/// Returns the last weights, unless it stops in step `stop_at`. A resumed job draws other ones at
/// first, and a step has several micro-batches.
inline Tensor train_recipe(Job& job, const Variation& vary, std::int64_t stop_at = 0) {
  torch::manual_seed(job.resumed() ? 99 : 0);
  Recipe recipe;
  recipe.is_plain = false;
  recipe.once = [&](const auto& action) { job.once("change", action); };
  vary(recipe);
  TorchModel model(job, "net", *recipe.net, *recipe.optimizer, recipe.options);
  recipe.set_up();
  TorchDataset data(Rows(Recipe::kStepsPerEpoch * kBatch).stacked());
  DataLoader train(job, "train", data,
                   {.batch_size = kBatch, .max_local_batch_size = 6, .shuffle = false});
  for (const int epoch : job.epochs(Recipe::kEpochs)) {
    recipe.begin_epoch(epoch);
    for (auto& step : train) {
      if (step.number() == stop_at) job.request_stop();
      recipe.before_forward(step.number());
      if (!model.backward(step, recipe.loss(step.batch().data, step.batch().target))) continue;
      recipe.before_update(step.number());
      model.update(step);
    }
  }
  const std::size_t hash = hash_of(recipe.weights());
  EXPECT_EQ(hash, job.group().broadcast(hash));
  job.log("hash {}", hash);
  if (recipe.tolerance > 0) {
    const Tensor plain = plain_weights(vary);
    EXPECT_LT(distance(recipe.weights(), plain), recipe.tolerance);
    torch::manual_seed(0);
    Recipe untrained;
    vary(untrained);
    EXPECT_GT(distance(untrained.weights(), plain), 0.05);
  }
  return recipe.weights();
}

template <class Fixture>
class Recipes : public Fixture {
 protected:
  /// Returns what the ranks printed, which must be no warning unless `warns`.
  std::string launch(int replicas, const Variation& vary, std::int64_t stop_at = 0,
                     bool warns = false) {
    Cluster job = this->start(replicas, [&](Job& own) { train_recipe(own, vary, stop_at); });
    EXPECT_TRUE(job.all_exit_with(stop_at > 0 ? exit_code::kStopped : 0));
    if (!warns) {
      EXPECT_THAT(job.output(), testing::Not(HasSubstr("warn")));
    }
    if (stop_at == 0) std::filesystem::remove_all(this->directory);
    return warns ? job.output() : job[0].out();
  }

  /// The job ends where the plain loop does on changing numbers of replicas, and on two it ends
  /// with the same bits whether or not it stops at the end of epoch 0 and within epochs 1 and 2.
  void expect_exact(const Variation& vary) {
    const std::string unbroken = launch(2, vary);
    EXPECT_THAT(unbroken, HasSubstr("hash"));
    if (this->backend() != Backend::kCpu) {  // where a launch is slow
      launch(2, vary, 6);
      EXPECT_EQ(launch(2, vary), unbroken);
      return;
    }
    for (const int step : {4, 6, 10}) launch(2, vary, step);
    EXPECT_EQ(launch(2, vary), unbroken);
    launch(3, vary, 6);
    launch(1, vary, 10);
    launch(2, vary);
  }
};

using TorchRecipe = Recipes<Torch>;
using TorchCpuRecipe = Recipes<TorchCpu>;

}  // namespace limber::test
