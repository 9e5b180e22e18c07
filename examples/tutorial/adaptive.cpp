// docs/tutorial.md: elastic.cpp, with a batch size that Limber chooses.

#include <limber/limber.hpp>

#include "line.hpp"

void train(limber::Job& job) {
  const Points points{.first = 0, .count = 1'000'000};
  Line line;
  const auto saved_line = job.track("line", line);
  limber::Gradients grads(job, 2);
  limber::DataLoader loader(job, "train", points, {.batch_size = 10, .max_batch_size = 200});

  for ([[maybe_unused]] const int epoch : job.effective_epochs(5)) {
    for (auto& step : loader) {
      line.backward(step.batch(), grads.span());
      if (step.reduce(grads)) {
        line.update(grads.span(), 0.0001 * (1 - job.fraction_done()) * step.lr_factor());
      }
    }
  }
  job.log("y = {:.1f}x + {:.1f}", line.slope, line.intercept);
}

int main() {
  return limber::run(train);
}
