// A batch controller on a simulated job, with a simulated clock.

#pragma once

#include <cmath>
#include <random>

#include "batch/batch_controller.hpp"
#include "batch/noise.hpp"
#include "limber/metrics/step_profiler.hpp"

namespace limber::test {

struct World {
  double fixed_seconds = 0.010;
  double sample_seconds = 0.0001;
  double sync_seconds = 0.005;
  double wait_share = 0;      // of the last micro-batch's compute, spent waiting for other ranks
  double noise_scale = 3000;  // in samples
  double grad_sqr = 1;        // as estimated
  double jitter = 0.03;
  double chore_seconds = 0;  // for each step, but done all at once in every `chore_period`-th
  int chore_period = 1;
  bool chore_between_steps = false;
  double load_seconds = 0;  // for each sample, but waited for in every `load_period`-th step
  int load_period = 1;
  double shard_seconds = 0;  // for each sample, but spent between steps, once in `shard_samples`
  std::int64_t shard_samples = 1;
  bool timed = true;
  double slowness = 1;       // of the whole machine
  double cold_slowness = 1;  // of the first 30 steps at a larger size than ever before
  int replicas = 2;
  BatchLimits limits{32, 32, 65536};
};

class Simulation {
 public:
  struct Change {
    std::int64_t step;
    std::int64_t from;
    Decision decision;
  };

  explicit Simulation(World initial, std::uint32_t seed = 0) : world(initial), random_(seed) {
    loader_.reference_batch_size = world.limits.reference_batch_size;
    split = split_of(world.limits.min_batch_size);
    restart();
  }

  void restart() {
    record_ = decode_job_record(encode_job_record(record_));
    controller_.emplace(Allocation{1, world.replicas}, world.limits, record_, loader_, Logger(),
                        std::launch::deferred);
    split = split_of(split.batch_size);
    announced_.reset();
    apply(controller_->decide_now(split));
  }

  /// The next step takes this much longer.
  void stall(double seconds) { stall_ = seconds; }

  void run(int steps) {
    const double best = best_goodput();
    for (int i = 0; i < steps; ++i, ++step_) {
      if (announced_ && step_ == announced_for_) apply(std::exchange(announced_, std::nullopt));
      const double seconds = take_step();
      spent_ += step_time(split);
      hindsight_ += step_time(split) * goodput(split) / best;
      controller_->observe(split, seconds, now_);
      if (auto decision = controller_->take_decision()) {
        announced_ = std::move(decision);
        announced_for_ = step_ + 3;
      }
    }
  }

  /// The true goodput of the current batch, as a fraction of the best batch's.
  [[nodiscard]] double quality() const { return goodput(split) / best_goodput(); }

  /// The time that the best schedule would have taken for the same progress ÷ the time taken.
  [[nodiscard]] double share_of_hindsight() const { return hindsight_ / spent_; }

  World world;
  Split split;
  std::vector<Change> changes;

 private:
  double take_step() {
    const Clock::time_point began = now_;
    const double chore =
        every(world.chore_period) * world.chore_seconds + std::exchange(stall_, 0.0);
    const bool halved = is_halved();
    StepProfiler profiler(record_.profile, 1, world.replicas);
    for (std::int64_t micro = 1; micro <= split.micro_batches; ++micro) {
      const bool last = micro == split.micro_batches;
      const double jitter = std::exp(world.jitter * std::normal_distribution<>()(random_)) *
                            world.slowness * (step_ < cold_until_ ? world.cold_slowness : 1);
      const double wait = every(world.load_period) * load_time(split);
      profiler.start(split.local_bsz(world.replicas), now_);
      profiler.add_data_wait(jitter * wait);
      profiler.add_sync_time(jitter * sync_time(split));
      pass(jitter * (wait + compute_time(split) + (last ? sync_time(split) : 0)));
      if (last && !world.chore_between_steps) {
        profiler.add_update_time(jitter * chore);
        pass(jitter * chore);
      }
      if (world.timed && !halved)
        profiler.commit(last ? StepKind::kOptimizer : StepKind::kAccumulation, now_);
    }
    if (world.chore_between_steps) pass(world.slowness * chore);
    unread_ -= split.batch_size;
    for (; world.shard_seconds > 0 && unread_ < 0; unread_ += world.shard_samples)
      pass(world.shard_seconds * static_cast<double>(world.shard_samples));
    if (halved || world.replicas * split.micro_batches > 1) ++observations_;
    loader_.noise = {world.grad_sqr, world.noise_scale, 1, observations_};
    return seconds_between(began, now_);
  }

  void pass(double seconds) {
    now_ += std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
  }
  [[nodiscard]] double every(int period) const { return (step_ + 1) % period == 0 ? period : 0; }
  [[nodiscard]] bool is_halved() const {
    const std::int64_t interval = whole_steps_per_halving(NoiseUse::kAdaptation, step_);
    return world.replicas * split.micro_batches == 1 && step_ % (interval + 1) == interval;
  }
  [[nodiscard]] Split split_of(std::int64_t size) const {
    return split_under(size, world.replicas, world.limits.max_local_batch_size);
  }
  [[nodiscard]] double samples(Split plan) const {
    return static_cast<double>(plan.local_bsz(world.replicas));
  }
  [[nodiscard]] double load_time(Split plan) const { return world.load_seconds * samples(plan); }
  [[nodiscard]] double compute_time(Split plan) const {
    return world.fixed_seconds + world.sample_seconds * samples(plan);
  }
  [[nodiscard]] double sync_time(Split plan) const {
    return world.replicas > 1 ? world.sync_seconds + world.wait_share * compute_time(plan) : 0;
  }
  [[nodiscard]] double step_time(Split plan) const {
    return static_cast<double>(plan.micro_batches) * (compute_time(plan) + load_time(plan)) +
           sync_time(plan) + world.chore_seconds +
           world.shard_seconds * static_cast<double>(plan.batch_size);
  }
  [[nodiscard]] double goodput(Split plan) const {
    const auto size = static_cast<double>(plan.batch_size);
    return size / (size + world.noise_scale) / step_time(plan);
  }
  [[nodiscard]] double best_goodput() const {
    double best = 0;
    for (std::int64_t size = world.limits.min_batch_size; size <= world.limits.max_batch_size;
         size += world.replicas * (1 + size / 256)) {
      best = std::max(best, goodput(split_of(size)));
    }
    return best;
  }
  void apply(const std::optional<Decision>& decision) {
    if (!decision) return;
    changes.push_back({step_, split.batch_size, *decision});
    split = decision->split;
    cold_until_ = split.batch_size > largest_ ? step_ + 30 : 0;
    largest_ = std::max(largest_, split.batch_size);
  }

  std::mt19937 random_;
  Clock::time_point now_;
  std::int64_t step_ = 0;
  std::int64_t observations_ = 0;
  std::int64_t cold_until_ = 0;
  std::int64_t largest_ = 0;
  std::int64_t unread_ = 0;
  double stall_ = 0;
  double spent_ = 0;
  double hindsight_ = 0;
  std::optional<Decision> announced_;
  std::int64_t announced_for_ = 0;
  JobRecord record_;
  LoaderRecord loader_;
  std::optional<BatchController> controller_;
};

}  // namespace limber::test
