#pragma once

// Trainers drawn at random from what ordinary code does, whose result shows every change to their
// state, and the order of the changes.

#include <limber/limber.hpp>
#include <numeric>
#include <random>

namespace limber::test {

class GeneratedTrainer {
 public:
  /// Called at every point at which a signal could make a difference.
  using Probe = std::function<void()>;

  explicit GeneratedTrainer(unsigned seed) : draw_(seed) {
    // Set-up, whose changes every launch repeats by design, ends at the first loop or pass.
    program_.push_back(below(3) == 0 ? make(Kind::kPass) : make_loop());
    for (int left = below(5); left > 0; --left) {
      program_.push_back(below(3) == 0 ? make_loop() : make_any());
    }
  }

  void run(Job& job, const Probe& probe) const { Run(job, probe).all(program_); }

 private:
  enum class Kind {
    kChange,
    kPass,
    kStream,
    kEvaluation,
    kOnce,
    kKeepBest,
    kCheckpoint,
    kFinish,
    kBreak,
    kLoop
  };

  struct Statement {
    Kind kind;
    int id;
    int variant;
    int epoch = 0;  // a loop's goal, or when to break
    std::vector<Statement> body;
  };

  struct Indices {
    [[nodiscard]] std::int64_t size() const { return count; }
    [[nodiscard]] static float fetch(std::span<const std::int64_t> indices) {
      return static_cast<float>(std::accumulate(indices.begin(), indices.end(), std::int64_t{0}));
    }
    std::int64_t count;
  };

  class Run {
   public:
    Run(Job& job, const Probe& probe) : job_(job), probe_(probe) {}

    void all(const std::vector<Statement>& program) {
      execute(program);
      job_.log("result {} {} {} after {} steps", weights_, average_, schedule_, job_.steps());
    }

   private:
    static void mix(std::uint64_t& state, std::uint64_t value) {
      state = (state ^ value) * 0x9e3779b97f4a7c15 + 1;
    }

    // False after a break.
    bool execute(const std::vector<Statement>& statements) {
      for (const Statement& each : statements) {
        probe_();
        if (each.kind == Kind::kBreak && job_.epoch() == each.epoch) return false;
        if (each.kind == Kind::kChange) mix(schedule_, weights_ + each.id);
        if (each.kind == Kind::kPass) pass(each);
        if (each.kind == Kind::kStream) stream();
        if (each.kind == Kind::kEvaluation) evaluate();
        if (each.kind == Kind::kOnce) once(each);
        if (each.kind == Kind::kKeepBest) keep_best(each);
        if (each.kind == Kind::kFinish && job_.epoch() == each.epoch) job_.finish("good enough");
        if (each.kind == Kind::kCheckpoint && in_loop_) job_.checkpoint();
        if (each.kind == Kind::kLoop) loop(each);
      }
      probe_();
      return true;
    }

    void loop(const Statement& statement) {
      in_loop_ = true;
      for ([[maybe_unused]] const int epoch : job_.epochs(statement.epoch)) {
        if (!execute(statement.body)) break;
      }
      in_loop_ = false;
    }

    bool update(Step& step, float gradient) {
      probe_();
      gradients_.span()[0] = gradient;
      if (!step.reduce(gradients_)) return false;
      mix(weights_, schedule_ + static_cast<std::uint64_t>(8 * gradients_.span()[0]));
      mix(average_, weights_);
      probe_();
      return true;
    }

    void pass(const Statement& statement) {
      for (auto& step : statement.id % 2 == 0 ? first_ : second_) {
        if (!update(step, step.batch())) continue;
        if (statement.variant == 0 && step.number() % 3 == 0) break;
        if (statement.variant != 1 || step.number() % 2 == 0) continue;
        step.commit();
        evaluate();
      }
    }

    void stream() {
      cursor_ = 0;
      while (driver_.begin_step() && cursor_ < 4) {
        for (auto& step : driver_.micro_batches(2)) update(step, static_cast<float>(cursor_));
        cursor_ += 2;
      }
      driver_.end_pass();
    }

    // With the average swapped in through a local, which a restart does not bring back.
    void evaluate() {
      const std::uint64_t trained = std::exchange(weights_, average_);
      for (auto& step : held_out_) {
        probe_();
        step.add("error", static_cast<double>(weights_ % 1000) + step.batch());
      }
      weights_ = trained;
      mix(schedule_, static_cast<std::uint64_t>(held_out_.total("error")));
    }

    void once(const Statement& statement) {
      job_.once(std::to_string(statement.id), [&] {
        if (statement.variant == 0) evaluate();
        if (statement.variant == 1) mix(schedule_, statement.id);
        probe_();
        job_.log("once {} in epoch {}", statement.id, job_.epoch());
      });
    }

    // A job.once in the middle of a swap, behind a test that the code before it makes false.
    void keep_best(const Statement& statement) {
      if (best_ == weights_) return;
      best_ = weights_;
      const std::uint64_t trained = std::exchange(weights_, average_);
      once(statement);
      weights_ = trained;
    }

    Job& job_;
    const Probe& probe_;
    std::uint64_t weights_ = 1, average_ = 2, schedule_ = 3, best_ = 0;
    int cursor_ = 0;
    std::array<Tracked, 5> saved_{job_.track("weights", weights_), job_.track("average", average_),
                                  job_.track("schedule", schedule_), job_.track("cursor", cursor_),
                                  job_.track("best", best_)};
    Gradients gradients_{job_, 1};
    Indices four_{4}, six_{6};
    DataLoader<Indices> first_{job_, "first", four_, {.batch_size = 2, .halve_steps = false}};
    DataLoader<Indices> second_{job_, "second", six_, {.batch_size = 2, .halve_steps = false}};
    StepDriver driver_{job_, "stream", {.batch_size = 2, .halve_steps = false}};
    EvalLoader<Indices> held_out_{job_, "held out", four_, {.local_batch_size = 2}};
    bool in_loop_ = false;
  };

  int below(int limit) { return static_cast<int>(draw_() % limit); }
  Statement make(Kind kind) { return {kind, ++ids_, below(4)}; }

  Statement make_any() {
    constexpr std::array kKinds{
        Kind::kChange, Kind::kChange,     Kind::kPass,       Kind::kStream,   Kind::kOnce,
        Kind::kOnce,   Kind::kEvaluation, Kind::kEvaluation, Kind::kKeepBest, Kind::kCheckpoint};
    return make(kKinds.at(below(kKinds.size())));
  }

  Statement make_loop() {
    Statement loop = make(Kind::kLoop);
    loop.epoch = epochs_ += 2;
    for (int left = 2 + below(4); left > 0; --left) loop.body.push_back(make_any());
    const auto insert = [&](const Statement& added) {
      loop.body.insert(loop.body.begin() + below(static_cast<int>(loop.body.size()) + 1), added);
    };
    insert(make(Kind::kPass));
    if (loop.variant == 0) insert({.kind = Kind::kBreak, .epoch = epochs_ - 1});
    if (loop.variant == 1) insert({.kind = Kind::kFinish, .epoch = epochs_ - 1});
    return loop;
  }

  std::mt19937 draw_;
  int ids_ = 0;
  int epochs_ = 0;
  std::vector<Statement> program_;
};

}  // namespace limber::test
