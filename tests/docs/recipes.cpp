#include "docs/recipes.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace recipes {
namespace {

// From 0 to 4 points, which differ between ranks and steps.
std::vector<Point> play(const limber::Job& job) {
  std::vector<std::int64_t> indices((job.steps() + 2 * job.rank()) % 5);
  std::iota(indices.begin(), indices.end(), 100 * job.steps() + 10 * job.rank());
  return Data{}.fetch(indices);
}

}  // namespace

void Parts::train(limber::DataLoader<const Data>& from, double rate) {
  for (auto& step : from) {
    line.backward(step.batch(), grads.span());
    if (step.reduce(grads)) line.update(grads.span(), rate);
  }
}

double Parts::evaluate(const Line& model, const Data& on) {
  limber::EvalLoader test(job, "test", on, {.local_batch_size = 5});
  for (auto& step : test) step.add("loss", model.loss(step.batch()));
  return test.total("loss") / static_cast<double>(on.size());
}

void Recipes::averaged_weights() {
  Line average = line;
  const auto saved_average = job.track("average", average);

  for (const int epoch : job.epochs(8)) {
    for (auto& step : loader) {
      line.backward(step.batch(), grads.span());
      if (!step.reduce(grads)) continue;
      line.update(grads.span(), 0.6);
      const auto kept = static_cast<float>(std::pow(0.8, step.gain()));
      average.slope = std::lerp(line.slope, average.slope, kept);
      average.intercept = std::lerp(line.intercept, average.intercept, kept);
    }
    std::swap(line, average);
    job.log("epoch {}: loss {}", epoch, evaluate(line));
    std::swap(line, average);
  }
  report(line);
  report(average);
}

void Recipes::best_model() {
  Line best;
  double best_loss = INFINITY;
  const auto saved_best = job.track("best", best);
  const auto saved_loss = job.track("best loss", best_loss);

  for (const int epoch : job.epochs(6)) {
    train(loader, 0.6);
    const double loss = evaluate(line);
    job.log("epoch {}: loss {}", epoch, loss);
    if (loss < best_loss) {
      best_loss = loss;
      best = line;
    }
  }
  job.log("kept loss {}", evaluate(best));
  report(best);
}

void Recipes::early_stopping() {
  double best_loss = INFINITY;
  int bad_epochs = 0;
  const auto saved_loss = job.track("best loss", best_loss);
  const auto saved_count = job.track("bad epochs", bad_epochs);

  for (const int epoch : job.epochs(100)) {
    train(loader, 0.3);
    const double loss = evaluate(line);
    job.log("epoch {}: loss {}", epoch, loss);
    bad_epochs = loss < best_loss ? 0 : bad_epochs + 1;
    best_loss = std::min(best_loss, loss);
    if (bad_epochs == 3) break;
  }
  report(line);
}

void Recipes::plateau_schedule() {
  double rate = 0.6;
  double best_loss = INFINITY;
  const auto saved_rate = job.track("rate", rate);
  const auto saved_loss = job.track("best loss", best_loss);

  for (const int epoch : job.epochs(8)) {
    train(loader, rate);
    const double loss = evaluate(line);
    job.log("epoch {}: loss {}", epoch, loss);
    if (loss > 0.99 * best_loss) rate /= 2;
    best_loss = std::min(best_loss, loss);
  }
  job.log("last rate {}", rate);
  report(line);
}

void WithOwnLoaders::k_folds() {
  const auto split = [this](std::int64_t fold) {
    return std::pair(Data{data.points, 20 * fold, 20}, Data{{.first = 20 * fold, .count = 20}});
  };

  std::vector<double> scores;
  const auto saved_scores = job.track("scores", scores);

  for (int fold = 0; fold < 3; ++fold) {
    const std::string name = fmt::format("fold {}", fold);
    const auto parts = split(fold);
    limber::DataLoader folds(job, name, parts.first, {.batch_size = 10});
    for ([[maybe_unused]] const int epoch : job.epochs(2 * (fold + 1))) train(folds, 0.05);
    job.once(name, [&] {
      scores.push_back(evaluate(line, parts.second));
      line = Line();
    });
  }
  for (const double score : scores) job.log("score {}", score);
  report(line);
}

void Recipes::fine_tuning() {
  job.once("new head", [&] { line.intercept = 0; });

  for (const int epoch : job.epochs(4)) {
    for (auto& step : loader) {
      line.backward(step.batch(), grads.span());
      if (epoch < 2) grads.span()[0] = 0;  // the slope is frozen at first
      if (step.reduce(grads)) line.update(grads.span(), 0.01);
    }
    job.log("epoch {}: slope {}", epoch, line.slope);
  }
  report(line);
}

void WithOwnLoaders::step_budget() {
  limber::DataLoader loader(job, "train", data, {.batch_size = 7, .steps_per_epoch = 5});

  for ([[maybe_unused]] const int epoch : job.effective_epochs(6)) {  // 30 steps
    for (auto& step : loader) {
      line.backward(step.batch(), grads.span());
      step.scalar("loss", line.loss(step.batch()) / static_cast<double>(step.size()));
      const double rate = 0.2 * (1 + std::cos(std::numbers::pi * job.fraction_done()));
      if (step.reduce(grads)) line.update(grads.span(), rate * step.lr_factor());
    }
    job.log("step {}, {:.0f}%: loss {}", job.steps(), 100 * job.fraction_done(), evaluate(line));
  }
  report(line);
}

void WithOwnLoaders::gathered_rollouts() {
  limber::StepDriver driver(job, "rollouts", {.batch_size = 64});
  while (job.steps() < 20 && driver.begin_step()) {
    std::vector<Point> all;
    for (const auto& rollout : job.group().allgather(play(job))) {
      all.insert(all.end(), rollout.begin(), rollout.end());
    }
    for (auto& step : driver.micro_batches(std::ssize(all))) {
      line.backward(std::span(all).subspan(step.offset(), step.size()), grads.span());
      if (step.reduce(grads)) line.update(grads.span(), 0.1);
    }
  }
  driver.end_pass();
  report(line);
}

void WithOwnLoaders::weighted_rollouts() {
  limber::StepDriver driver(job, "rollouts", {.batch_size = 64});
  while (job.steps() < 20 && driver.begin_step()) {
    const std::vector<Point> own = play(job);
    const int total = job.group().allreduce(static_cast<int>(own.size()));
    for (auto& step : driver.micro_batches(std::max(total, job.replicas()))) {
      step.set_weight(static_cast<double>(own.size()));
      line.backward(own, grads.span());
      if (step.reduce(grads)) line.update(grads.span(), 0.1);
    }
  }
  driver.end_pass();
  report(line);
}

}  // namespace recipes
