// docs/tutorial.md: plain.cpp, on any number of replicas and able to resume.

#include <limber/limber.hpp>

#include "line.hpp"

void train(limber::Job& job) {
  const Points points{.first = 0, .count = 1000};
  Line line;
  const auto saved_line = job.track("line", line);
  limber::Gradients grads(job, 2);
  limber::DataLoader loader(job, "train", points, {.batch_size = 10});

  for (const int epoch : job.epochs(3)) {
    for (auto& step : loader) {
      line.backward(step.batch(), grads.span());
      if (step.reduce(grads)) line.update(grads.span(), 0.02);
    }
    job.log("epoch {}: y = {:.3f}x + {:.3f}", epoch, line.slope, line.intercept);
  }
}

int main() {
  return limber::run(train);
}
