// The example's step under Limber ÷ the same maths in a bare loop, on one replica at batch 64.

#include <limber/limber.hpp>
#include <numeric>

#include "fashion_mnist/mlp.hpp"
#include "measure.hpp"

namespace limber::bench {
namespace {

constexpr std::int64_t kBatch = 64;
constexpr std::int64_t kStepsPerRound = 65;
constexpr double kLearningRate = 1e-4;

struct RandomImages {
  [[nodiscard]] static std::int64_t size() { return kBatch * kStepsPerRound; }
  [[nodiscard]] fashion::Batch fetch(std::span<const std::int64_t> indices) const {
    fashion::Batch batch;
    batch.pixels.reserve(indices.size() * fashion::kPixels);
    for (const std::int64_t index : indices) {
      const float* image = &pixels[index * fashion::kPixels];
      batch.pixels.insert(batch.pixels.end(), image, image + fashion::kPixels);
      batch.labels.push_back(static_cast<std::uint8_t>(index % fashion::kClasses));
    }
    return batch;
  }

  std::vector<float> pixels = std::vector<float>(size() * fashion::kPixels);
};

void compare(Job& job, int rounds) {
  RandomImages images;
  fill_randomly(images.pixels);
  fashion::Mlp model(0);
  fashion::Sgd sgd(model);
  const auto saved_model = job.track("model", model);
  const auto saved_sgd = job.track("optimizer", sgd);
  // Both sides use this memory, so that neither is luckier with the caches.
  Gradients grads(job, model.size(), {.zero_on_advance = false});
  DataLoader train(job, "train", images, {.batch_size = kBatch});
  std::vector<std::int64_t> order(RandomImages::size());
  std::iota(order.begin(), order.end(), 0);

  std::vector<double> bare, limber, ratios;
  for (const int round : job.epochs(rounds)) {
    std::ranges::shuffle(order, std::minstd_rand(round));
    bare.push_back(seconds_of([&] {
      for (std::int64_t at = 0; at < RandomImages::size(); at += kBatch) {
        model.backward(images.fetch(std::span(order).subspan(at, kBatch)), grads.span());
        sgd.update(grads.span(), kLearningRate);
      }
    }));
    limber.push_back(seconds_of([&] {
      for (auto& step : train) {
        model.backward(step.batch(), grads.span());
        if (step.reduce(grads)) sgd.update(grads.span(), kLearningRate * step.lr_factor());
      }
    }));
    ratios.push_back(limber.back() / bare.back());
  }
  job.log("{:>12} {:>12}", "bare µs", "Limber µs");
  job.log("{:>12.1f} {:>12.1f}", 1e6 * median(bare) / kStepsPerRound,
          1e6 * median(limber) / kStepsPerRound);
  print_ratio(median(ratios));
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::run({.log = {.level = "warning"}}, [&](limber::Job& job) {
    limber::bench::compare(job, limber::bench::is_tiny(argc, argv) ? 1 : 75);
  });
}
