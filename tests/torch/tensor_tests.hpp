#pragma once

// Element types, sparse gradients, and tensors that the forward pass changes.

#include <c10/core/impl/COW.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/adagrad.h>

#include "awkward_trainers.hpp"
#include "own_optimizers.hpp"
#include "recipes.hpp"

namespace limber::test {

TEST_P(TorchRecipe, Float64KeepsItsPrecision) {
  expect_exact([](Recipe& it) {
    const Tensor mean = it.net->register_buffer("mean", torch::zeros(kFeatures, device));
    it.net->to(torch::kDouble);
    it.use<optim::Adam>(it.net->parameters(), optim::AdamOptions(0.02).eps(1e-3));
    it.options = {.bucket_bytes = 64, .overlap = true};
    it.forward = [&it, mean](const Tensor& inputs) {
      mean.lerp_(inputs.mean(0), 0.1);
      return it.net->forward(inputs);
    };
    it.tolerance = 1e-13;
  });
}

TEST_F(TorchCpuRecipe, HalfTypesTrainOnTheCpu) {
  for (const auto type : {torch::kBFloat16, torch::kHalf}) {
    expect_exact([=](Recipe& it) {
      it.net->to(type);
      it.use<optim::Adam>(it.net->parameters(), optim::AdamOptions(0.02).eps(1e-2));
      it.options = {.bucket_bytes = 64, .overlap = true};
      it.tolerance = 0.02;
    });
  }
}

TEST_F(TorchCpuRecipe, ThreeTypesShareAModel) {
  expect_exact([](Recipe& it) {
    it.backbone->to(torch::kDouble);
    it.head->bias.set_data(it.head->bias.to(torch::kBFloat16));
    use_sgd(it, *it.net);
    it.options = {.bucket_bytes = 1, .overlap = true};
    it.forward = [&](const Tensor& inputs) {
      const Tensor hidden = it.backbone(inputs.to(torch::kDouble)).tanh().to(torch::kFloat);
      return hidden.matmul(it.head->weight.t()) + it.head->bias;
    };
    it.tolerance = 0.02;
  });
}

constexpr std::int64_t kRows = 3000;

/// Three for each sample, of which the first two are often the same.
inline Tensor words_of(const Tensor& inputs, std::int64_t rows = kRows) {
  const Tensor words = inputs.slice(1, 0, 3).abs().mul(1e4).to(torch::kLong) % rows;
  words.slice(1, 0, 2).remainder_(7);
  return words;
}

inline nn::Embedding add_words(Recipe& recipe, const nn::EmbeddingOptions& options) {
  nn::Embedding words(options);
  words->to(device);
  recipe.backbone->register_module("words", words);
  recipe.forward = [&recipe, words](const Tensor& inputs) mutable {
    const Tensor bags = words(words_of(inputs, words->weight.size(0)));
    return recipe.net->forward(inputs + bags.sum(1));
  };
  return words;
}

/// Whether the update will know its rows without a search.
inline bool has_known_rows(const Tensor& gradient) {
  return c10::impl::cow::is_cow_data_ptr(gradient.storage().data_ptr());
}

inline Tensor add_sparse_words(Recipe& recipe, bool stays_sparse) {
  Tensor table = add_words(recipe, nn::EmbeddingOptions(kRows, kFeatures).sparse(true))->weight;
  recipe.before_update = [=, &recipe](std::int64_t /*step*/) {
    if (recipe.is_plain) {
      // As LibTorch needs it for all but the simplest updates.
      table.mutable_grad() = table.grad().to_dense();
      return;
    }
    EXPECT_EQ(has_known_rows(table.grad()), stays_sparse);
  };
  return table;
}

TEST_F(TorchCpuRecipe, ASparseGradientStaysSparseIfTheOptimizerTakesIt) {
  const auto sgd = optim::SGDOptions(0.1);
  for (const auto& options : {sgd, optim::SGDOptions(sgd).momentum(0.5).nesterov(true),
                              optim::SGDOptions(sgd).momentum(0.5).weight_decay(0.01)}) {
    expect_exact([&](Recipe& it) {
      add_sparse_words(it, options.weight_decay() == 0);
      it.use<optim::SGD>(it.net->parameters(), options);
    });
  }
  expect_exact([](Recipe& it) {
    add_sparse_words(it, true);
    it.use<optim::Adagrad>(it.net->parameters(), optim::AdagradOptions(0.1).eps(1e-3));
  });
}

TEST_F(TorchCpuRecipe, AnOptimizerOfTheTrainersGetsASparseGradient) {
  expect_exact([](Recipe& it) {
    const nn::Embedding words = add_words(it, nn::EmbeddingOptions(kRows, kFeatures).sparse(true));
    it.use<ForTables>(words->parameters(), 0.5);
  });
}

TEST_F(TorchCpuRecipe, ASparseGradientIsClipped) {
  expect_exact([](Recipe& it) {
    add_sparse_words(it, true);
    it.net->to(torch::kDouble);
    it.use<optim::SGD>(it.net->parameters(), 0.5);
    it.before_update = [&it, check = it.before_update](std::int64_t step) {
      check(step);
      EXPECT_GT(nn::utils::clip_grad_norm_(it.net->parameters(), 0.1), 0.2);
    };
    it.tolerance = 1e-12;
  });
}

// No module says that it is sparse, and only some ranks use it, until it is used densely too.
TEST_F(TorchCpuRecipe, AGradientIsReducedAsItComes) {
  expect_exact([](Recipe& it) {
    const Tensor table = it.backbone->register_parameter("table", torch::randn({kRows, kFeatures}));
    use_sgd(it, *it.net);
    const auto number = std::make_shared<std::int64_t>();
    it.before_forward = [=](std::int64_t step) { *number = step; };
    it.forward = [&it, table, number](const Tensor& inputs) {
      const Tensor chosen = inputs.slice(1, 0, 1).gt(0.9);
      Tensor sum = *number == 12 ? inputs + table[0] : inputs;
      if (chosen.any().item<bool>()) {
        sum = sum + chosen * torch::embedding(table, words_of(inputs), -1, false, true).sum(1);
      }
      return it.net->forward(sum);
    };
    it.before_update = [&it, table](std::int64_t step) {
      if (!table.grad().defined()) return;
      if (it.is_plain) table.mutable_grad() = table.grad().to_dense();
      if (step <= 4) return;  // by when it has been used, and reduced densely once
      EXPECT_EQ(has_known_rows(table.grad()), !it.is_plain && step < 12) << step;
    };
  });
}

// The gain after a pass in which one rank's gradient is once not finite.
inline double gain_of_table(Job& job, const std::string& name, bool sparse, at::ScalarType type) {
  torch::manual_seed(0);
  // Wide enough that a step's rows take several messages.
  nn::Embedding words(nn::EmbeddingOptions(80, 30'000).sparse(sparse));
  words->to(type);
  optim::SGD sgd(words->parameters(), 0.1);
  TorchModel model(job, name, *words, sgd);
  TorchDataset data(Rows(4 * 80).stacked());
  DataLoader train(
      job, name, data,
      {.batch_size = 80, .max_local_batch_size = 20, .reference_batch_size = 2, .shuffle = false});
  double gain = 0;
  int updates = 0;
  const std::int64_t spoilt = job.steps() + 2;
  for (auto& step : train) {
    const Tensor loss = words(words_of(step.batch().data, 80)).square().mean();
    if (!model.backward(step, loss * (step.number() == spoilt && job.rank() == 1 ? NAN : 1)))
      continue;
    gain = step.gain();
    model.update(step);
    ++updates;
  }
  EXPECT_EQ(updates, 3);
  return gain;
}

TEST_F(TorchCpu, NoiseAndNonFiniteStepsAreFoundInAnyFormOfGradient) {
  finish(2, [](Job& job) {
    const double gain = gain_of_table(job, "dense", false, torch::kFloat);
    EXPECT_TRUE(gain > 1.5 && gain < 30) << gain;
    EXPECT_NEAR(gain_of_table(job, "sparse", true, torch::kFloat), gain, 1e-3);
    EXPECT_NEAR(gain_of_table(job, "double", false, torch::kDouble), gain, 1e-3);
  });
}

// The rules must not cost the options their use as a constant.
constexpr TorchOptions kConstantOptions{.bucket_bytes = 64};
static_assert(kConstantOptions.merge.empty());

TEST_P(TorchRecipe, BuffersMergeByTheirRules) {
  expect_exact([](Recipe& it) {
    const auto add = [&](const char* name, const Tensor& first) {
      return it.net->register_buffer(name, first.to(device));
    };
    const Tensor seen = add("seen", torch::zeros({}, torch::kLong));
    const Tensor low = add("low", torch::full({kFeatures}, 2.0));
    const Tensor high = add("high", torch::full({2, kFeatures / 2}, -2.0).t());
    const Tensor bank = add("bank", torch::zeros(kRows));
    use_sgd(it, *it.net);
    const limber::TorchOptions options{.merge = {{"seen", limber::Merge::kSum},
                                                 {"low", limber::Merge::kMin},
                                                 {"high", limber::Merge::kMax},
                                                 {"bank", limber::Merge::kAnyRank}}};
    it.options = options;
    it.forward = [=, &it](const Tensor& inputs) {
      seen.add_(inputs.size(0));
      low.copy_(torch::minimum(low, inputs.amin(0)));
      high.copy_(torch::maximum(high, inputs.amax(0).view_as(high)));
      const Tensor slots = words_of(inputs).select(1, 2);
      bank.put_(slots, slots.to(torch::kFloat));
      return it.net->forward(inputs);
    };
  });
}

TEST_P(Torch, AQueueTakesTheFirstRanksMicroBatchesInTurnAndNoneOfASkippedStep) {
  finish(2, [](Job& job) {
    nn::Linear net(kFeatures, 1);
    const Tensor queue = net->register_buffer("queue", torch::full({16}, -1, torch::kLong));
    const Tensor next = net->register_buffer("next", torch::zeros({}, torch::kLong));
    const Tensor low = net->register_buffer("low", torch::full({}, INFINITY));
    optim::SGD sgd(net->parameters(), 0.1);
    EXPECT_THAT(
        [&] { TorchModel(job, "a", placed(*net), sgd, {.merge = {{"qeue", Merge::kSum}}}); },
        refusal("merge is \"qeue\", but must be that of a buffer"));
    TorchModel model(
        job, "net", *net, sgd,
        {.merge = {
             {"queue", Merge::kFirstRank}, {"next", Merge::kFirstRank}, {"low", Merge::kMin}}});
    TorchDataset data(Rows(4 * 4).stacked());
    DataLoader train(job, "train", data, {.batch_size = 4, .max_local_batch_size = 1});
    for (auto& step : train) {
      const std::int64_t mark = 100 * step.number() + 10 * job.rank() + (step.is_last() ? 1 : 0);
      queue[next.item<std::int64_t>()].fill_(mark);
      next.add_(1);
      low.clamp_max_(-mark);
      if (step.number() == 3 && job.rank() == 0) step.set_weight(0);
      const Tensor loss = net(step.batch().data).mean() * (step.number() == 2 ? NAN : 1);
      if (model.backward(step, loss)) model.update(step);
    }
    EXPECT_EQ(next.item<int>(), 6);
    EXPECT_TRUE(queue.cpu().slice(0, 0, 7).equal(torch::tensor({100, 101, 310, 311, 400, 401, -1})))
        << queue.cpu();
    EXPECT_EQ(low.item<float>(), -411);
  });
}

TEST_F(TorchCpuRecipe, ABufferThatLeavesAnInfinityIsNamed) {
  Cluster job = start(1, [](Job& own) {
    train_recipe(own, [](Recipe& it) {
      const Tensor high = it.head->register_buffer("high", torch::full({}, -INFINITY));
      use_sgd(it, *it.net);
      it.before_forward = [=](std::int64_t step) { high.clamp_min_(step); };
      it.tolerance = 0;
    });
  });
  EXPECT_TRUE(job.all_exit_with(exit_code::kFailed));
  EXPECT_EQ(count_of(job.output(), R"({{"head.high", limber::Merge::kMax}})"), 1);
}

TEST_P(TorchRecipe, AnEmbeddingsMaxNormIsAppliedOnAllRanks) {
  expect_exact([](Recipe& it) {
    add_words(it, nn::EmbeddingOptions(100, kFeatures).max_norm(0.5));
    use_sgd(it, *it.net);
  });
}

TEST_P(Torch, WhatAnEvaluationChangesIsMergedToo) {
  finish(2, [](Job& job) {
    nn::Embedding words(nn::EmbeddingOptions(kRows, kFeatures).max_norm(0.5));
    optim::SGD sgd(words->parameters(), 0.1);
    const TorchModel model(job, "net", placed(*words), sgd);
    Tensor expected = words->weight.detach().clone();
    Rows rows(kBatch);
    torch::embedding_renorm_(expected, words_of(rows.inputs), 0.5, 2);
    TorchDataset data(rows.stacked());
    EvalLoader test(job, "test", data, {.local_batch_size = 5});
    for (auto& part : test) words(words_of(part.batch().data));
    EXPECT_LT(distance(words->weight, expected), 1e-6);
  });
}

TEST_F(TorchCpuRecipe, AParameterThatDriftsIsNamedUnlessItHasARule) {
  const auto centering = [](bool by_data, const std::vector<std::pair<std::string, Merge>>& merge) {
    return [=](Recipe& it) {
      use_sgd(it, *it.net);
      it.options.merge = merge;
      it.forward = [&it, by_data](const Tensor& inputs) {
        by_data ? it.head->bias.detach().add_(inputs.mean(), 0.1)
                : it.head->bias.detach().clamp_(-0.1, 0.1);
        return it.net->forward(inputs);
      };
    };
  };
  const std::string log = launch(2, centering(true, {}), 10, true);
  EXPECT_EQ(count_of(log, "the forward pass changes head.bias differently on each rank"), 1);
  std::filesystem::remove_all(directory);

  launch(2, centering(false, {}));
  launch(2, [&](Recipe& it) {
    centering(true, {{"head.bias", Merge::kMean}})(it);
    it.tolerance = 0;
  });
}

}  // namespace limber::test
