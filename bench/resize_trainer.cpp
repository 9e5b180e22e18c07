// usage: resize_trainer STATE_BYTES FILE
// Limber's side of scripts/bench resize, which torchft_trainer.py mirrors. A step sleeps for 10 ms.
// After each, it appends to FILE the time, the step, the replicas, and the samples lost and
// repeated so far. Unless `limber run` has started it, it prints "ready" and waits for a line.

#include <cmath>
#include <fstream>
#include <iostream>
#include <limber/limber.hpp>
#include <thread>

namespace limber::bench {
namespace {

constexpr std::int64_t kBatch = 96;

struct Indices {
  [[nodiscard]] static std::int64_t size() { return std::int64_t{1} << 40; }
  [[nodiscard]] static std::vector<std::int64_t> fetch(std::span<const std::int64_t> indices) {
    return {indices.begin(), indices.end()};
  }
};

// Step s should apply samples s·kBatch and up, once each. The gradient's last element counts
// others.
struct Ledger {
  void apply(std::span<const float> mean) {
    for (std::int64_t i = 0; i <= kBatch; ++i) {
      const std::int64_t count = std::lround(mean[i] * kBatch);
      lost += i < kBatch && count == 0 ? 1 : 0;
      repeated += i < kBatch ? std::max<std::int64_t>(count - 1, 0) : count;
    }
    ++steps;
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(steps, lost, repeated);
  }

  std::int64_t steps = 0, lost = 0, repeated = 0;
};

void train(Job& job, std::vector<char>& weights, std::ostream& record) {
  Ledger ledger;
  const auto saved_ledger = job.track("ledger", ledger);
  const auto saved_weights = job.track("weights", weights);
  Gradients gradients(job, kBatch + 1);
  const Indices data;
  DataLoader loader(job, "train", data, {.batch_size = kBatch, .shuffle = false});
  for ([[maybe_unused]] const int epoch : job.epochs(1)) {
    for (auto& step : loader) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      for (const std::int64_t index : step.batch()) {
        const std::int64_t place = index - ledger.steps * kBatch;
        gradients.span()[place >= 0 && place < kBatch ? place : kBatch] +=
            1 / static_cast<float>(step.size());
      }
      if (!step.reduce(gradients)) continue;
      ledger.apply(gradients.span());
      ++weights.back();
      const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
      record << fmt::format("{} {} {} {} {}\n", now.count(), ledger.steps, job.replicas(),
                            ledger.lost, ledger.repeated)
             << std::flush;
    }
  }
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  if (argc != 3) return limber::exit_code::kBadUsage;
  std::vector<char> weights(std::stoul(argv[1]), 1);
  std::ofstream record(argv[2], std::ios::app);
  if (std::getenv("LIMBER_LAUNCH_ID") == nullptr) {
    std::cout << "ready\n" << std::flush;
    std::cin.get();
  }
  return limber::run([&](limber::Job& job) { limber::bench::train(job, weights, record); });
}
