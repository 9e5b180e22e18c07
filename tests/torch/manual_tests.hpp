#pragma once

// The example, and the loops that the manual shows.

#include <sstream>

#include "fixture.hpp"
#include "manual_loops.hpp"
#include "support/tools.hpp"
#include "trainers.hpp"

namespace limber::test {

TEST_F(TorchCpu, TheExampleLearns) {
  LIMBER_NEEDS(std::filesystem::exists("/usr/share/datasets/fashion-mnist") &&
                   std::filesystem::exists(program("fashion_conv")),
               "the examples, and the package dataset-fashion-mnist");
  Cluster job(2, directory, {program("fashion_conv"), "--train-samples", "3200", "--epochs", "1"},
              {{"OMP_NUM_THREADS", "1"}});
  ASSERT_TRUE(job.all_exit_with(0));
  const std::string out = job[0].out();
  const std::string last = R"({"steps": 100, "samples": 3200, "accuracy": )";
  ASSERT_THAT(out, HasSubstr(last));
  EXPECT_GT(std::stod(out.substr(out.find(last) + last.size())), 0.72);
}

TEST_F(TorchCpu, BothLoopsOfTheManualLearn) {
  finish(2, [](Job& job) {
    Rows rows(320);
    nn::Sequential plain(nn::Linear(kFeatures, 2)), elastic(nn::Linear(kFeatures, 2));
    plain_loop(plain, rows.stacked());
    elastic_loop(job, elastic, rows.stacked());
    for (nn::Sequential net : {plain, elastic}) {
      // From about 3.
      EXPECT_LT(torch::mse_loss(net->forward(rows.inputs), rows.targets).item<double>(), 0.05);
    }
  });
}

TEST_F(TorchCpu, TheManualsLoopForAdamLearnsInFewerSteps) {
  finish(2, [](Job& job) {
    Rows rows(2048);
    TorchDataset data(rows.stacked());
    nn::Linear net(kFeatures, 2);

    torch::optim::AdamW adamw(net->parameters());
    limber::TorchModel model(job, "net", *net, adamw);
    limber::DataLoader loader(
        job, "train", data,
        {.batch_size = 256, .reference_batch_size = 16, .scaling = limber::scaling::adam()});

    for ([[maybe_unused]] const int epoch : job.effective_epochs(4)) {
      for (auto& step : loader) {
        const auto loss = torch::mse_loss(net->forward(step.batch().data), step.batch().target);
        if (!model.backward(step, loss)) continue;
        adamw.param_groups()[0].options().set_lr(0.03 * (1 - job.fraction_done()));
        model.update(step);
      }
    }

    EXPECT_LT(torch::mse_loss(net(rows.inputs), rows.targets).item<double>(), 0.05);
    EXPECT_LT(job.steps(), 4 * 2048 / 16);
  });
}

// The lines between two markers that do not begin with `left_out`, less their first characters.
inline std::string lines_between(std::string_view path, std::string_view begin,
                                 std::string_view end, std::size_t margin, char left_out = '\0') {
  std::istringstream file(read_file(source_path(path)));
  std::string lines;
  bool inside = false;
  for (std::string line; std::getline(file, line) && !(inside && line.ends_with(end));) {
    if (inside && !line.starts_with(left_out)) lines += line.erase(0, margin) + '\n';
    inside = inside || line.ends_with(begin);
  }
  EXPECT_NE(lines, "");
  return lines;
}

TEST(TorchDocs, TheDiffGoesFromOneCompiledLoopToTheOther) {
  for (const auto& [name, left_out] : {std::pair("plain", '+'), std::pair("elastic", '-')}) {
    EXPECT_EQ(lines_between("docs/libtorch.md", "```diff", "```", 1, left_out),
              lines_between("tests/torch/manual_loops.hpp", fmt::format("// sample: {}", name),
                            "// end of sample", 2));
  }
}

}  // namespace limber::test
