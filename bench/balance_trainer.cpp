// usage: balance_trainer compute|wait even|balanced SECONDS SWAP_SECONDS SLOWNESS...
// A replica takes SLOWNESS times as long over a sample, which it spends on arithmetic, or asleep as
// if waiting for a device. Every SWAP_SECONDS the slownesses move on by one rank. Prints the
// samples a second from the first step on, so the time to find the shares counts.

#include <limber/limber.hpp>
#include <numeric>
#include <thread>

#include "limber/base/internal/time.hpp"

namespace limber::bench {
namespace {

constexpr std::int64_t kEvenShare = 128;
constexpr std::size_t kWeights = 32768;
constexpr std::chrono::microseconds kWaitPerSample{50};

struct Rows {
  [[nodiscard]] static std::int64_t size() { return std::int64_t{1} << 40; }
  [[nodiscard]] static std::int64_t fetch(std::span<const std::int64_t> indices) {
    return indices.front();
  }
};

void compute(std::int64_t samples, std::span<const float> weights, std::span<float> gradient) {
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    const float error = std::inner_product(weights.begin(), weights.end(), gradient.begin(), 1.0F);
    gradient[sample % kWeights] += 1e-3F / error;
  }
}

void train(Job& job, const std::vector<std::string>& words) {
  if (std::ssize(words) != 4 + job.replicas()) {
    throw UsageError(
        "usage: balance_trainer compute|wait even|balanced SECONDS SWAP_SECONDS SLOWNESS...");
  }
  const double seconds = std::stod(words[2]);
  const double swap_seconds = std::stod(words[3]);
  const std::vector<float> weights(kWeights, 1);
  Gradients gradients(job, kWeights);
  const Rows data;
  DataLoader loader(
      job, "train", data,
      {.batch_size = kEvenShare * job.replicas(), .balance_replicas = words[1] == "balanced"});
  job.group().barrier();
  const Clock::time_point began = Clock::now();
  double elapsed = 0;
  for (auto& step : loader) {
    const int place = (job.rank() + static_cast<int>(elapsed / swap_seconds)) % job.replicas();
    const std::int64_t work = step.size() * std::stoi(words[4 + place]);
    words[0] == "wait" ? std::this_thread::sleep_for(work * kWaitPerSample)
                       : compute(work, weights, gradients.span());
    if (!step.reduce(gradients)) continue;
    elapsed = seconds_since(began);
    if (elapsed > seconds) job.finish("time is up");
  }
  job.log(R"({{"throughput": {}}})", static_cast<double>(job.samples()) / elapsed);
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::run({.log = {.level = "warning"}},
                     [&](limber::Job& job) { limber::bench::train(job, {argv + 1, argv + argc}); });
}
