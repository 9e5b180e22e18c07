#pragma once

// A trainer may treat a sparse table's gradient as the dense tensor that it appears to be.

#include "tensor_tests.hpp"

namespace limber::test {

inline Variation with_table_gradient(const std::function<void(const Tensor&, std::int64_t)>& use) {
  return [=](Recipe& it) {
    const Tensor table = add_words(it, nn::EmbeddingOptions(kRows, kFeatures).sparse(true))->weight;
    use_sgd(it, *it.net, 0.1);
    it.before_update = [=, &it](std::int64_t step) {
      if (it.is_plain) table.mutable_grad() = table.grad().to_dense();
      use(table, step);
    };
  };
}

TEST_F(TorchCpuRecipe, ATablesGradientTakesAnyDenseOperation) {
  const std::vector<std::function<void(const Tensor&)>> uses{
      [](const Tensor& table) { nn::utils::clip_grad_value_(table, 0.01); },
      [](const Tensor& table) { table.grad().view(-1).slice(0, 0, 1000).add_(0.1); },
      [](const Tensor& table) { table.grad().add_(torch::ones_like(table), 0.1); },
      [](const Tensor& table) { table.grad().data_ptr<float>()[table.numel() - 1] = 1; },
      [](const Tensor& table) { table.mutable_grad() = table.grad().sign(); },
      [](const Tensor& table) { table.grad().set_data(table.grad() + 0.1); },
      [](const Tensor& table) { nn::utils::clip_grad_norm_(table, 0.01, INFINITY); },
      [](const Tensor& table) {
        table.grad()[-1].fill_(1);
        nn::utils::clip_grad_norm_(table, 0.1);
      }};
  for (const auto& use : uses) {
    SCOPED_TRACE(&use - uses.data());
    launch(2, with_table_gradient([&](const Tensor& table, std::int64_t step) {
             EXPECT_TRUE(table.grad().isfinite().all().item<bool>());
             if (step % 3 == 0) use(table);
           }));
  }
}

TEST_F(TorchCpuRecipe, APointerToATablesGradientMayBeKept) {
  launch(1, with_table_gradient([](const Tensor& table, std::int64_t step) {
           static float* kept = nullptr;
           if (kept != table.grad().const_data_ptr()) kept = table.grad().data_ptr<float>();
           kept[100 * step] = 1;
         }));
}

// So a rank that alone takes a pointer, as for a log, stays equal to the others.
TEST_F(TorchCpuRecipe, SearchingForATablesRowsGivesTheSameBits) {
  const auto clipping = [](bool takes_pointer) {
    return with_table_gradient([=](const Tensor& table, std::int64_t /*step*/) {
      if (takes_pointer) table.grad().data_ptr();
      nn::utils::clip_grad_norm_(table, 0.05);
    });
  };
  EXPECT_EQ(launch(2, clipping(true)), launch(2, clipping(false)));
}

TEST_F(TorchCpu, ATablesGradientIsDenseAfterTheUpdateToo) {
  finish(1, [](Job& job) {
    nn::Embedding words(nn::EmbeddingOptions(kRows, kFeatures).sparse(true));
    optim::SGD sgd(words->parameters(), 0.1);
    TorchModel model(job, "net", *words, sgd);
    TorchDataset data(Rows(2 * kBatch).stacked());
    DataLoader train(job, "train", data, {.batch_size = kBatch});
    for (auto& step : train) {
      if (model.backward(step, words(words_of(step.batch().data)).sum())) model.update(step);
      EXPECT_EQ(words->weight.grad().view(-1).sum().item<float>(), 3 * kBatch * kFeatures);
      EXPECT_TRUE(has_known_rows(words->weight.grad()));
    }
  });
}

}  // namespace limber::test
