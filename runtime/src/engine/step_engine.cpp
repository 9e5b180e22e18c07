#include "engine/step_engine.hpp"

#include <algorithm>
#include <cmath>

#include "batch/noise.hpp"
#include "common/sampler.hpp"
#include "engine/job_core.hpp"
#include "engine/loader_setup.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {

std::shared_ptr<StepEngine> StepEngine::create(JobCore& core, const std::string& name,
                                               const LoaderOptions& options,
                                               std::optional<std::int64_t> dataset_size) {
  core.stops.check_alive();
  auto engine = std::make_shared<StepEngine>(
      core, name, options, set_up_loader(core.job, core.participants, name, options, dataset_size));
  engine->id_ = core.participants.add(name, engine);
  return engine;
}

StepEngine::StepEngine(JobCore& core, const std::string& name, const LoaderOptions& options,
                       LoaderRecord& state)
    : core_(core),
      name_(name),
      scaling_(options.scaling),
      state_(state),
      planner_(core.job, core.memory_guard, core.known_speeds, name, options, state),
      seed_(derive_seed(core.job.record.seed, "steps")) {}

// The job's phase is that of the loader which is in a step. An idle one leaves it alone, so after
// an exception in an update the state stays unfit to save.
void StepEngine::enter(Stage stage) {
  stage_ = stage;
  switch (stage) {
    case Stage::kComputing:
    case Stage::kReduced:
      return core_.stops.set_phase(Phase::kComputing);
    case Stage::kUpdating:
      return core_.stops.set_phase(Phase::kUpdating);
    case Stage::kCommitted:
    case Stage::kRolledBack:
      return core_.stops.set_phase(Phase::kBetweenSteps);
    case Stage::kIdle:
    case Stage::kBegun:
      return;
  }
}

std::optional<std::int64_t> StepEngine::begin_step() {
  const auto has_step = [this] { return state_.left_of(1) > 0 && core_.position.wants_step(); };
  if (open_pass() && has_step()) {
    core_.stops.between_steps(pass_point_);  // which may decide to finish
    if (has_step()) {
      ended_by_itself_ = false;
      if (planner_.apply_announced()) warmed_up_ = false;
      enter(Stage::kBegun);
      step_began_ = Clock::now();
      core_.telemetry.begin_step(step_began_, planner_.balances());
      take_waits();
      core_.timer.mark(StepPoint::kStart);
      return state_.left_of(planner_.current().batch_size);
    }
  }
  close_pass(/*by_trainer=*/false);
  ended_by_itself_ = true;
  return std::nullopt;
}

void StepEngine::plan_step(std::int64_t samples) {
  if (stage_ != Stage::kBegun) throw UsageError("micro_batches needs a begin_step before it");
  require(samples >= 1 && samples <= state_.left_of(planner_.current().batch_size),
          "a step's number of samples", samples, "be from 1 to the size that begin_step returned");
  layout_ = planner_.layout(core_.job.record.step, samples);
  step_number_ = core_.job.record.step + 1;
  progress_before_ = core_.job.record.progress;
  noise_ = state_.noise;
  micro_number_ = 0;

  const std::int64_t local_bsz = layout_.largest_local_bsz();
  const bool untried = core_.memory_guard.is_untried(name_, local_bsz);
  // A launch that runs out of memory saves nothing.
  if (untried && core_.job.record.step > 0) core_.checkpointer.secure_step();
  // Ranks must pass the same count, and a short step is where a stream's may differ.
  if (!state_.dataset_size && samples < planner_.current().batch_size) core_.stops.raise_flag();
  core_.states.copy_for_rollback();
  core_.memory_guard.begin_step(name_, local_bsz);
  core_.timer.set_disturbed(untried);
  start_timing(step_began_);
  begin_micro_batch();
}

void StepEngine::start_timing(Clock::time_point now) {
  micro_began_ = now;
  host_time_ = {};
  core_.timer.profiler().start(planner_.current().local_bsz(layout_.replicas), now);
}

void StepEngine::begin_micro_batch() {
  micro_batch_ = layout_.micro_batch(micro_number_);
  weight_ = micro_batch_.padding ? 0 : static_cast<double>(micro_batch_.range.size);
  enter(Stage::kComputing);
}

void StepEngine::note_data_ready(std::optional<double> prefetch_seconds) {
  const Clock::time_point now = Clock::now();
  prefetch_seconds_ = prefetch_seconds;
  host_time_.data = seconds_between(micro_began_, now);
  core_.timer.profiler().add_data_wait(host_time_.data);
  core_.telemetry.enter(Activity::kCompute, now);
  core_.timer.mark(StepPoint::kDataReady);
  core_.participants.for_each_gradients([](const GradientsCore& each) {
    if (each.options.zero_on_advance) each.buffer->zero();
  });
  core_.participants.for_each_companion(
      [this](StepCompanion& each) { each.begin_micro_batch(StepView(*this)); });
}

void StepEngine::set_weight(double weight) {
  if (stage_ != Stage::kComputing) throw UsageError("step.set_weight must come before step.reduce");
  require(weight >= 0 && std::isfinite(weight), "a micro-batch's weight", weight,
          "be finite and at least 0");
  if (!micro_batch_.padding) weight_ = weight;
}

void StepEngine::add_scalar(std::string_view name, double value) {
  if (stage_ == Stage::kCommitted) throw UsageError("step.scalar must come before step.commit");
  core_.telemetry.step_scalars().add(name, value);
}

void StepEngine::check_gradients(std::span<Gradients* const> gradients) {
  if (micro_number_ > 0) {
    if (std::ranges::equal(gradients, reduced_)) return;
    throw UsageError("every micro-batch of an optimizer step must reduce the same Gradients");
  }
  reduced_.clear();
  for (Gradients* next : gradients) {
    if (std::ranges::count(reduced_, next) > 0)
      throw UsageError("step.reduce was given the same Gradients twice");
    reduced_.push_back(next);
  }
  if (reduced_.empty()) throw UsageError("step.reduce needs at least one Gradients");
  std::int64_t bytes = 0;
  for (Gradients* each : reduced_) {
    const bool halves = core_of(*each).options.element == ElementType::kBfloat16;
    bytes += static_cast<std::int64_t>(core_of(*each).size) * (halves ? 2 : 4);
  }
  if (bytes > 0) core_.job.record.gradient_bytes = bytes;
}

bool StepEngine::reduce(std::span<Gradients* const> gradients) {
  core_.stops.check_alive();
  if (stage_ != Stage::kComputing)
    throw UsageError("step.reduce was called twice for one micro-batch");
  check_gradients(gradients);
  enter(Stage::kReduced);
  if (!is_last()) {
    for (Gradients* each : gradients) core_of(*each).buffer->accumulate(weight_);
    core_.participants.for_each_companion(
        [this](StepCompanion& each) { each.end_micro_batch(StepView(*this)); });
    if (core_.job.plane.failed()) core_.job.plane.raise();
    return false;
  }

  const Clock::time_point began = Clock::now();
  compute_waits_ = take_waits();
  core_.telemetry.enter(Activity::kSync, began);
  const bool urgent = core_.stops.has_urgent_vote();
  core_.timer.mark(StepPoint::kSyncBegan);
  for (Gradients* each : gradients) core_of(*each).buffer->queue_reduce(weight_, urgent);
  core_.participants.for_each_companion(
      [this](StepCompanion& each) { each.end_micro_batch(StepView(*this)); });
  Reduction sum = core_of(*gradients.front()).buffer->reduce(weight_, urgent);
  for (Gradients* each : gradients.subspan(1)) {
    const Reduction part = core_of(*each).buffer->reduce(weight_, false);
    sum.mean_sqr += part.mean_sqr;
    sum.scatter += part.scatter;
  }
  core_.participants.for_each_companion([&](StepCompanion& each) {
    if (!each.reduce(StepView(*this))) sum.mean_sqr = NAN;
  });
  core_.timer.mark(StepPoint::kSyncEnded);
  reduced_at_ = Clock::now();
  core_.telemetry.enter(Activity::kUpdate, reduced_at_);
  take_waits();
  host_time_.sync = seconds_between(began, reduced_at_);
  core_.timer.profiler().add_sync_time(host_time_.sync);
  core_.memory_guard.complete_micro_batches();
  updates_ = conclude(sum);
  enter(Stage::kUpdating);
  return updates_;
}

void StepEngine::require_equal_counts() {
  const std::vector<std::string> counts = core_.job.plane.allgather(
      "the count given to micro_batches", std::to_string(layout_.split.batch_size));
  const auto other =
      std::ranges::find_if(counts, [&](const auto& one) { return one != counts[0]; });
  if (other == counts.end()) return;
  core_.stops.fail_together(fmt::format(
      "loader \"{}\", step {}: micro_batches was given {} samples on rank 0 but {} on rank {}; it "
      "takes the count of the whole step, the same on all ranks, so agree on one first, as with "
      "job.group().allgather",
      name_, step_number_, counts[0], *other, other - counts.begin()));
}

bool StepEngine::conclude(const Reduction& reduction) {
  reduction_ = reduction;
  core_.stops.set_hurry(reduction.flagged);
  if (reduction.flagged && !state_.dataset_size) require_equal_counts();
  if (reduction.weight == 0) {
    core_.job.job_log.warn("step {}: every weight is 0, so the update is skipped", step_number_);
    core_.participants.roll_back();
    return false;
  }
  if (std::isfinite(reduction.mean_sqr)) {
    observe_noise(noise_, reduction, layout_.split.batch_size,
                  gain() * static_cast<double>(planner_.noise_interval()));
    core_.participants.for_each_companion([](StepCompanion& each) { each.accept_step(); });
    return true;
  }
  const int in_a_row = core_.job.record.skipped_in_a_row + 1;
  if (in_a_row >= core_.job.settings.limit.non_finite_steps) {
    core_.stops.fail_together(fmt::format(
        "the gradient was not finite in {} steps in a row, up to step {} (limit.non_finite_steps); "
        "the learning rate may be too high{}",
        in_a_row, step_number_, core_.checkpointer.fall_back()));
  }
  core_.job.job_log.warn("step {}: the gradient is not finite, so the update is skipped",
                         step_number_);
  core_.participants.roll_back();
  return false;
}

// The seconds spent in collectives since the last call, which say nothing of this rank's speed.
double StepEngine::take_waits() {
  const Clock::duration waited = core_.job.plane.waited();
  return Seconds(waited - std::exchange(waited_, waited)).count();
}

void StepEngine::end_timing(StepKind kind, Clock::time_point now) {
  if (!warmed_up_ || core_.timer.disturbed()) return;
  const bool reduced = kind == StepKind::kOptimizer;
  if (reduced) host_time_.update = seconds_between(reduced_at_, now);
  if (!planner_.balances()) {
    if (!layout_.typical) return;
    core_.timer.profiler().add_update_time(host_time_.update);
    core_.timer.commit(kind, planner_.current().local_bsz(layout_.replicas), now);
    return;
  }
  host_time_.whole = seconds_between(micro_began_, now);
  ShareLabel label{id_, step_number_, layout_.share(), micro_number_};
  if (layout_.typical && planner_.settled()) label.profiled = layout_.split;
  label.prefetch = prefetch_seconds_;
  if (reduced) {
    label.compute_waits = compute_waits_;
    label.update_waits = take_waits();
  }
  core_.timer.commit_share(kind, label, host_time_);
}

bool StepEngine::advance() {
  core_.stops.check_alive();
  if (stage_ == Stage::kComputing) {
    throw UsageError(fmt::format("loader \"{}\" advanced without a call to step.reduce", name_));
  }
  if (is_last()) {
    commit();
    return false;
  }
  const Clock::time_point now = Clock::now();
  end_timing(StepKind::kAccumulation, now);
  core_.telemetry.step_scalars().end_micro_batch(weight_);
  core_.telemetry.enter(Activity::kData, now);
  start_timing(now);
  core_.timer.mark(StepPoint::kStart);
  ++micro_number_;
  begin_micro_batch();
  return true;
}

void StepEngine::commit() {
  if (stage_ == Stage::kCommitted) return;
  if ((stage_ != Stage::kReduced && stage_ != Stage::kUpdating) || !is_last()) {
    throw UsageError("step.commit must follow the step.reduce of a step's last micro-batch");
  }
  const Clock::time_point now = Clock::now();
  if (updates_) end_timing(StepKind::kOptimizer, now);
  JobRecord& record = core_.job.record;
  const std::int64_t samples = layout_.split.batch_size;
  if (updates_) {
    state_.noise = noise_;
    record.progress += gain();
    // Whole numbers up to the reference batch, so that effective epochs end exactly on time.
    state_.effective_samples += scale() <= 1
                                    ? static_cast<double>(samples)
                                    : gain() * static_cast<double>(state_.reference_batch_size);
    record.skipped_in_a_row = 0;
    record.last_finite_step = step_number_;
  } else if (reduction_.weight > 0) {
    ++record.skipped_in_a_row;
  }
  ++record.step;
  record.samples += samples;
  state_.use(samples);
  core_.telemetry.step_scalars().end_micro_batch(weight_);
  core_.telemetry.step_scalars().commit_step(step_number_);

  enter(Stage::kCommitted);
  core_.marks.leave_step();
  const double interval = core_.timer.end_interval(now);
  const bool ordinary = std::exchange(warmed_up_, true) && !core_.timer.disturbed() &&
                        samples == planner_.current().batch_size && planner_.settled();
  core_.stops.note_step_time(seconds_between(step_began_, now));
  planner_.observe(ordinary ? std::optional(interval) : std::nullopt, now);
  core_.hints.observe(record, state_, now);
  const bool shown = core_.telemetry.shows_progress(now) && core_.position.in_loop();
  core_.telemetry.end_step(state_, shown ? core_.position.fraction_done() : 0, now);
}

void StepEngine::abandon_step(bool by_exception) {
  const bool updating = stage_ == Stage::kUpdating;
  if (!updating && stage_ != Stage::kComputing && stage_ != Stage::kReduced) return;
  if (updating && !by_exception) {
    commit();  // the update has been applied, so it counts
    return;
  }
  const bool failed = by_exception && !core_.stops.interrupted_with();
  if (failed && layout_.halved && !updating) planner_.explain_halving(layout_);
  core_.telemetry.abandon_step(failed);
  core_.telemetry.step_scalars().abandon_step();
  core_.participants.for_each_gradients(
      [](const GradientsCore& each) { each.buffer->discard_accumulated(); });
  if (!by_exception) core_.memory_guard.abandon_step();
  updating ? core_.marks.freeze(Marks::Source::kNone) : core_.participants.roll_back();
  enter(updating ? Stage::kIdle : Stage::kRolledBack);
}

std::uint64_t StepEngine::seed() const {
  return derive_seed(derive_seed(seed_, step_number_), micro_batch_.index);
}

std::uint64_t StepEngine::update_seed() const {
  return derive_seed(derive_seed(core_.job.record.seed, "updates"), step_number_);
}

double StepEngine::scale() const {
  return static_cast<double>(layout_.split.batch_size) /
         static_cast<double>(state_.reference_batch_size);
}

double StepEngine::gain() const {
  return limber::gain({noise_.grad_sqr(), noise_.grad_var(state_.reference_batch_size)}, scale());
}

UpdateScaling StepEngine::scaling() const {
  bool scales_moments = false;
  const double step_gain = gain();
  const double lr_factor = scaling_({scale(), step_gain, progress_before_, &scales_moments});
  return {lr_factor, scales_moments, step_gain, scale()};
}

}  // namespace limber
