#pragma once

// Trainers for what only a GPU has. Each rank checks its own results.

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "trainers.hpp"

namespace limber::test {

inline void order(const c10::Stream& earlier, const c10::Stream& later) {
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

/// The upper layer runs on a stream of its own, so its gradient arrives there, in the first bucket.
inline void expect_side_stream_results(Job& job) {
  const auto make = [] {
    torch::manual_seed(0);
    nn::Linear lower(kFeatures, 256);
    nn::Sequential made(lower, nn::Linear(nn::LinearOptions(256, 2).bias(false)));
    placed(*made);
    return made;
  };
  auto net = make(), plain = make();
  optim::SGD sgd(net->parameters(), kRate), plain_sgd(plain->parameters(), kRate);
  TorchModel model(job, "net", *net, sgd, {.bucket_bytes = 1});
  Rows rows(10 * kBatch);
  TorchDataset data(rows.stacked());
  DataLoader train(job, "train", data, {.batch_size = kBatch, .shuffle = false});

  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::Stream usual = streams.getDefaultStream(device), side = streams.getNewStream(device);
  for (auto& step : train) {
    const Tensor hidden = net[0]->as<nn::Linear>()->forward(step.batch().data);
    Tensor outputs;
    order(usual, side);
    {
      const c10::StreamGuard guard(side);
      outputs = net[1]->as<nn::Linear>()->forward(hidden);
    }
    order(side, usual);
    if (model.backward(step, torch::mse_loss(outputs, step.batch().target))) model.update(step);
  }

  for (std::int64_t at = 0; at < 10 * kBatch; at += kBatch) {
    plain_sgd.zero_grad();
    torch::mse_loss(plain->forward(rows.inputs.narrow(0, at, kBatch)),
                    rows.targets.narrow(0, at, kBatch))
        .backward();
    plain_sgd.step();
  }
  EXPECT_LT(distance(flatten(*net), flatten(*plain)), 1e-5);
  EXPECT_GT(distance(flatten(*make()), flatten(*plain)), 0.01);
}

/// The names of the operations that `action` itself calls, one to a line.
inline std::string operations_of(const std::function<void()>& action) {
  static std::string names;
  static int depth = 0;
  names.clear();
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (depth++ == 0) names += fmt::format("{}\n", call.name());
        return nullptr;
      },
      [](const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) { --depth; }));
  action();
  at::removeCallback(handle);
  return names;
}

/// With the options that make_optimizer leaves out, and in the cases that must not be fused.
inline void expect_fused_updates(Job& job) {
  struct OwnAdam : optim::Adam {
    using Adam::Adam;
  };
  using Tensors = std::vector<Tensor>;
  int number = 0;
  const auto check = [&](const std::string& operation, const auto& make_optimizer_for) {
    torch::manual_seed(0);
    Awkward net;
    torch::manual_seed(0);
    Awkward plain;
    auto optimizer = make_optimizer_for(distinct_parameters(net));
    auto plain_optimizer = make_optimizer_for(distinct_parameters(plain));
    const std::string name = std::to_string(++number);
    TorchModel model(job, name, net, optimizer);
    TorchDataset data(Rows(8 * kBatch).stacked());
    DataLoader train(job, name, data, {.batch_size = kBatch, .shuffle = false});
    for (auto& step : train) {
      const auto& [inputs, targets] = step.batch();
      plain_optimizer.zero_grad();
      torch::mse_loss(plain.forward(inputs), targets).backward();
      plain_optimizer.step();
      if (!model.backward(step, torch::mse_loss(net.forward(inputs), targets))) continue;
      const std::string called = operations_of([&] { model.update(step); });
      EXPECT_EQ(called.find(operation.empty() ? "aten::_f" : operation) == std::string::npos,
                operation.empty())
          << name << ":\n"
          << called;
    }
    EXPECT_LT(distance(flatten(net), flatten(plain)), 1e-5) << name;
  };
  const auto adam = optim::AdamOptions(kRate).eps(1e-4);
  check("_fused_adam_", [&](const Tensors& all) { return optim::Adam(all, adam); });
  check("_fused_adamw_", [](const Tensors& all) {
    return optim::AdamW(
        all,
        optim::AdamWOptions(kRate).eps(1e-4).betas({0.8, 0.9}).amsgrad(true).weight_decay(0.5));
  });
  check("_fused_sgd_", [](const Tensors& all) { return optim::SGD(all, kRate); });
  check("_fused_sgd_", [](const Tensors& all) {
    return optim::SGD(all, optim::SGDOptions(kRate).momentum(0.9).nesterov(true));
  });
  check("_fused_sgd_", [](const Tensors& all) {
    return optim::SGD(all, optim::SGDOptions(kRate).momentum(0.9).dampening(0.5));
  });
  check("_foreach_addcdiv_", [](const Tensors& all) {
    return optim::RMSprop(all, optim::RMSpropOptions(kRate / 4).eps(1e-3).weight_decay(0.1));
  });
  check("", [&](const Tensors& all) { return OwnAdam(all, adam); });
  check("", [&](Tensors all) {
    all.push_back(all.front());
    return optim::Adam(all, adam);
  });
}

inline void expect_mixed_types_to_learn(Job& job) {
  nn::Linear lower(kFeatures, 16), upper(16, 2);
  lower->to(torch::kBFloat16);
  nn::Sequential net(lower, upper);
  optim::AdamW adam(net->parameters(), 0.02);
  TorchModel model(job, "net", placed(*net), adam);
  const auto loss = [&](const Tensor& inputs, const Tensor& targets) {
    return torch::mse_loss(upper(lower(inputs.to(torch::kBFloat16)).to(torch::kFloat)), targets);
  };
  const Tensor first = flatten(*lower);
  Rows rows(40 * kBatch);
  TorchDataset data(rows.stacked());
  DataLoader train(job, "train", data, {.batch_size = kBatch, .max_local_batch_size = 6});
  for (auto& step : train) {
    if (model.backward(step, loss(step.batch().data, step.batch().target))) model.update(step);
  }
  EXPECT_LT(loss(rows.inputs, rows.targets).item<double>(), 0.2);  // from about 3
  EXPECT_GT(distance(first, flatten(*lower)), 0.05);
  const std::size_t hash = hash_of(flatten(*net));
  EXPECT_EQ(hash, job.group().broadcast(hash));
}

}  // namespace limber::test
