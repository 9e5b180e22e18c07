#pragma once

// The samples of docs/recipes.md, on the tutorial's line.

#include <csignal>
#include <limber/limber.hpp>

#include "tutorial/line.hpp"

namespace recipes {

/// The tutorial's points, less a range. The fetch that uses up `fetches_left` raises SIGTERM.
struct Data {
  static inline int fetches_left = 0;

  Points points;
  std::int64_t gap_begin = 0, gap_size = 0;

  [[nodiscard]] std::int64_t size() const { return points.size() - gap_size; }
  [[nodiscard]] std::vector<Point> fetch(std::span<const std::int64_t> indices) const {
    if (--fetches_left == 0) std::raise(SIGTERM);
    std::vector<std::int64_t> kept(indices.begin(), indices.end());
    for (std::int64_t& index : kept) index += index < gap_begin ? 0 : gap_size;
    return points.fetch(kept);
  }
};

/// What the recipes share. Each ends by logging what it has found.
struct Parts {
  void train(limber::DataLoader<const Data>& from, double rate);
  double evaluate(const Line& model, const Data& on);
  double evaluate(const Line& model) { return evaluate(model, held_out); }
  void report(const Line& model) const { job.log("line {} {}", model.slope, model.intercept); }

  limber::Job& job;
  const Data data{{.first = 0, .count = 60}};
  const Data held_out{{.first = 1000, .count = 20}};
  Line line;
  const limber::Tracked saved_line = job.track("line", line);
  limber::Gradients grads{job, 2};
};

struct Recipes : Parts {
  void averaged_weights();
  void best_model();
  void early_stopping();
  void plateau_schedule();
  void fine_tuning();

  limber::DataLoader<const Data> loader{job, "train", data, {.batch_size = 10}};
};

struct WithOwnLoaders : Parts {
  void k_folds();
  void step_budget();
  void gathered_rollouts();
  void weighted_rollouts();
};

}  // namespace recipes
