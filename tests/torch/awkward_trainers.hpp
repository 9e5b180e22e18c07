#pragma once

// Trainers that do what a simple loop does not. Each rank checks its own results.

#include <gmock/gmock.h>

#include <set>

#include "trainers.hpp"

namespace limber::test {

inline auto refusal(const char* text) {
  return testing::ThrowsMessage<UsageError>(testing::HasSubstr(text));
}

/// Predicts tokens. One table is tied to the output, and the other's gradient may be sparse.
struct TokenModel : nn::Module {
  static constexpr std::int64_t kTokens = 11;

  /// The mean over the tokens of sequences whose lengths differ.
  Tensor loss(const Tensor& tokens, bool sparse) const {
    const Tensor hidden = torch::embedding(tied, tokens, -1, false, sparse) +
                          torch::embedding(extra, tokens, -1, false, sparse);
    return torch::cross_entropy_loss(hidden.tanh().matmul(tied.t()), (tokens * 3 + 1) % kTokens);
  }

  Tensor tied = register_parameter("tied", torch::randn({kTokens, 4}).to(device));
  Tensor extra = register_parameter("extra", torch::randn({4, kTokens}).to(device).t());
};

struct Sequences {
  [[nodiscard]] std::int64_t size() const { return samples; }
  [[nodiscard]] static Tensor fetch(std::span<const std::int64_t> indices) {
    std::vector<Tensor> sequences;
    for (const std::int64_t index : indices) {
      sequences.push_back(torch::arange(index, index + 1 + index * index % 9));
    }
    return (torch::cat(sequences) % TokenModel::kTokens).to(device);
  }

  std::int64_t samples = 0;
};

/// Evaluates after each step, asks to stop in step `stop_at`, and ends where a plain loop does.
inline void train_on_tokens(Job& job, std::int64_t stop_at, bool sparse) {
  constexpr std::int64_t kSteps = 12;
  torch::manual_seed(0);
  TokenModel plain;
  torch::manual_seed(job.resumed() ? 99 : job.rank());
  TokenModel net;
  const auto options = optim::AdamOptions(0.05).eps(1e-4);
  optim::Adam adam(net.parameters(), options), plain_adam(plain.parameters(), options);
  optim::StepLR scheduler(adam, 4, 0.5), plain_scheduler(plain_adam, 4, 0.5);
  TorchModel model(job, "net", net, adam,
                   {.scheduler = &scheduler, .bucket_bytes = 1, .overlap = true});
  const Sequences data{kSteps * 7}, held_out{5};
  DataLoader train(job, "train", data,
                   {.batch_size = 7, .max_local_batch_size = 2, .shuffle = false});
  EvalLoader test(job, "test", held_out, {.local_batch_size = 2});
  for (auto& step : train) {
    if (step.number() == stop_at) job.request_stop();
    step.set_weight(static_cast<double>(step.batch().numel()));
    if (!model.backward(step, net.loss(step.batch(), sparse))) continue;
    model.update(step);
    scheduler.step();
    step.commit();
    for (auto& part : test) part.add("loss", net.loss(part.batch(), sparse).item<double>());
  }

  const Tensor first = flatten(plain);
  for (std::int64_t at = 0; at < data.size(); at += 7) {
    plain_adam.zero_grad();
    const Tensor indices = torch::arange(at, at + 7);
    plain.loss(Sequences::fetch({indices.const_data_ptr<std::int64_t>(), 7}), false).backward();
    plain_adam.step();
    plain_scheduler.step();
  }
  EXPECT_LT(distance(flatten(net), flatten(plain)), 1e-4);
  EXPECT_GT(distance(first, flatten(plain)), 0.1);
}

/// The last backward pass of step `failing` throws half way, once. Prints a hash.
inline void train_past_a_throw(Job& job, bool overlap, std::int64_t failing) {
  nn::Sequential lower(nn::Linear(kFeatures, 4), nn::BatchNorm1d(4), nn::Dropout(0.3));
  nn::Linear upper(4, 2);
  nn::Module net;
  net.register_module("lower", lower);
  net.register_module("upper", upper);
  optim::SGD sgd(net.parameters(), 0.1);
  TorchModel model(job, "net", placed(net), sgd, {.bucket_bytes = 1, .overlap = overlap});
  TorchDataset data(Rows(3 * kBatch).stacked());
  DataLoader train(job, "train", data, {.batch_size = kBatch, .max_local_batch_size = 6});
  const auto pass = [&] {
    for (auto& step : train) {
      const Tensor hidden = lower->forward(step.batch().data);
      if (step.is_last() && step.number() == failing) {
        failing = 0;
        hidden.register_hook([](const Tensor&) { throw std::range_error("in backward"); });
      }
      try {
        if (model.backward(step, torch::mse_loss(upper(hidden), step.batch().target))) {
          model.update(step);
        }
      } catch (const std::range_error&) {
        EXPECT_THAT([&] { return model.reduce(step); }, refusal("backward pass threw"));
        throw;
      }
    }
  };
  if (failing != 0) {
    EXPECT_THROW(pass(), std::range_error);
  }
  pass();
  job.log("hash {}", hash_of(flatten(net)));
}

/// Trains one layer of three, with noise, and clips by the norm of every gradient there is. The
/// second layer is another model's, and the third no optimizer's.
inline void expect_equal_updates(Job& job) {
  nn::Sequential net(nn::Linear(kFeatures, 4), nn::Linear(4, 4), nn::BatchNorm1d(4));
  optim::SGD trained(net[0]->parameters(), 0.1), resting(net[1]->parameters(), 0.1);
  TorchModel model(job, "net", placed(*net), trained);
  const TorchModel other(job, "other", *net[1], resting);
  TorchDataset data(Rows(2 * kBatch + 2).stacked());  // which ends in single samples and padding
  DataLoader train(job, "train", data, {.batch_size = kBatch});
  std::set<float> draws;
  for (auto& step : train) {
    net->train(step.size() > 1);
    if (!model.backward(step, net->forward(step.batch().data).exp().mean())) continue;
    const double norm = nn::utils::clip_grad_norm_(net->parameters(), 0.01);
    EXPECT_EQ(norm, job.group().broadcast(norm));
    const auto noise = torch::randn(1, device).item<float>();
    EXPECT_EQ(noise, job.group().broadcast(noise));
    draws.insert(noise);
    net->parameters().front().grad().add_(noise);
    model.update(step);
  }
  EXPECT_EQ(draws.size(), 3);
  const std::size_t hash = hash_of(flatten(*net));
  EXPECT_EQ(hash, job.group().broadcast(hash));
}

inline void expect_refused_gradients(Job& job) {
  nn::Linear first(kFeatures, 4), last(4, 1);
  nn::Sequential net(first, last);
  optim::SGD sgd(net->parameters(), 0.1);
  TorchModel model(job, "net", placed(*net), sgd, {.bucket_bytes = 1, .overlap = true});
  TorchDataset data(Rows(kBatch).stacked());
  DataLoader train(job, "train", data, {.batch_size = kBatch, .max_local_batch_size = 6});
  // A pass in which `meddle` is shown the last micro-batch's hidden layer.
  const auto pass = [&](const std::function<void(const Tensor&)>& meddle) {
    for (auto& step : train) {
      const Tensor hidden = first(step.batch().data);
      if (step.is_last()) meddle(hidden);
      if (model.backward(step, last(hidden).mean())) model.update(step);
    }
  };
  const auto nest_a_backward = [&](const Tensor& hidden) {
    hidden.register_hook([inner = last->bias.sum()](const Tensor&) { inner.backward(); });
  };
  const auto freeze = [&](const Tensor& /*hidden*/) { last->bias.requires_grad_(false); };
  EXPECT_THAT([&] { pass(nest_a_backward); }, refusal("a second gradient"));
  EXPECT_THAT([&] { pass(freeze); }, refusal("changed within step 1"));
  for (const Tensor& parameter : net->parameters()) parameter.requires_grad_(false);
  EXPECT_THAT([&] { pass(freeze); }, refusal("no parameter of model \"net\" requires"));
  EXPECT_EQ(job.steps(), 0);
}

}  // namespace limber::test
