// Sums the numbers below 1,000 through the gradient, and is preempted once on the way.

#include <csignal>
#include <limber/limber.hpp>
#include <numeric>

namespace {

struct Numbers {
  [[nodiscard]] std::int64_t size() const { return 1000; }
  [[nodiscard]] float fetch(std::span<const std::int64_t> indices) const {
    return static_cast<float>(std::reduce(indices.begin(), indices.end())) /
           static_cast<float>(indices.size());
  }
};

void train(limber::Job& job) {
  double sum = 0;
  const auto saved_sum = job.track("sum", sum);
  limber::Gradients grads(job, 1);
  const Numbers numbers;
  limber::DataLoader loader(job, "numbers", numbers, {.batch_size = 10});

  for ([[maybe_unused]] const int epoch : job.epochs(1)) {
    for (auto& step : loader) {
      if (step.number() == 20 && job.rank() == 0) std::raise(SIGTERM);
      grads.span()[0] = step.batch();
      if (step.reduce(grads)) sum += grads.span()[0] * static_cast<double>(step.batch_size());
    }
  }
  job.log("resumed: {}, replicas: {}, sum: {:.0f}", job.resumed(), job.replicas(), sum);
}

}  // namespace

int main() {
  return limber::run(train);
}
