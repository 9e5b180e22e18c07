// docs/tutorial.md: elastic.cpp, with an evaluation and a learning-rate schedule.

#include <limber/limber.hpp>

#include "line.hpp"

void train(limber::Job& job) {
  const Points points{.first = 0, .count = 1000};
  Line line;
  const auto saved_line = job.track("line", line);
  limber::Gradients grads(job, 2);
  limber::DataLoader loader(job, "train", points, {.batch_size = 10});

  double rate = 0.02;
  const auto saved_rate = job.track("rate", rate);
  const Points held_out{.first = 1000, .count = 200};
  limber::EvalLoader test(job, "test", held_out, {.local_batch_size = 50});

  for (const int epoch : job.epochs(3)) {
    if (epoch > 0) rate /= 2;
    for (auto& step : loader) {
      line.backward(step.batch(), grads.span());
      if (step.reduce(grads)) line.update(grads.span(), rate);
    }
    for (auto& step : test) step.add("loss", line.loss(step.batch()));
    job.log("epoch {}: rate {}, loss {:.3f}", epoch, rate, test.total("loss") / 200);
  }
}

int main() {
  return limber::run(train);
}
