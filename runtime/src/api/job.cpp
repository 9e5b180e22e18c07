#include "limber/runtime/job.hpp"

#include <cmath>
#include <cstdio>

#include "common/names.hpp"
#include "engine/job_core.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

constexpr std::size_t kMaxReasonBytes = 1000;

// When an exception ends the first handle, every tracked state is still alive for a last save.
class StateHandle {
 public:
  StateHandle(std::shared_ptr<TrackedState> state, std::weak_ptr<StopPoints> stops)
      : state_(std::move(state)), stops_(std::move(stops)) {}
  StateHandle(const StateHandle&) = delete;
  StateHandle& operator=(const StateHandle&) = delete;
  ~StateHandle() {
    if (std::uncaught_exceptions() <= exceptions_) return;
    if (const auto stops = stops_.lock()) stops->note_unwinding();
  }

 private:
  std::shared_ptr<TrackedState> state_;
  std::weak_ptr<StopPoints> stops_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace

int Job::rank() const {
  return core_->job.plane.rank();
}

int Job::replicas() const {
  return core_->job.plane.size();
}

Group& Job::group() {
  return core_->job.plane.group();
}

std::int64_t Job::steps() const {
  return core_->job.record.step;
}

std::int64_t Job::samples() const {
  return core_->job.record.samples;
}

int Job::epoch() const {
  return core_->job.record.epoch;
}

double Job::progress() const {
  return core_->job.record.progress;
}

double Job::fraction_done() const {
  return core_->position.fraction_done();
}

std::uint64_t Job::seed() const {
  return core_->job.record.seed;
}

bool Job::resumed() const {
  return core_->resumed;
}

const std::filesystem::path& Job::directory() const {
  return core_->job.directory;
}

StepProfiler& Job::profiler() {
  return core_->timer.profiler();
}

Tracked Job::track(const std::string& name, std::function<void(std::ostream&)> save,
                   std::function<void(std::istream&)> load, TrackOptions options) {
  core_->stops.check_alive();
  const auto state =
      std::make_shared<TrackedState>(TrackedState{name, std::move(save), std::move(load), options});
  const bool caught_up = core_->position.caught_up() || core_->replay.arrived();
  if (caught_up) core_->states.note_caught_up();
  const bool had_ended = core_->states.has_ended(name);
  std::string bytes = core_->states.add(state);
  if ((rank() == 0 && core_->checkpointer.enabled()) || core_->process.membership) {
    core_->marks.copy().reserve(*state, std::move(bytes));
  }
  core_->replay.note_tracked(*state);
  if (had_ended && !caught_up && !state->restored && !options.optional) {
    core_->job.job_log.warn(
        "state \"{}\" starts afresh: its handle had ended before the checkpoint", name);
  }
  return {std::make_shared<StateHandle>(state, core_->weak_stops), state->restored};
}

detail::LoopRange<const int> Job::epochs(int count) {
  require(count >= 0, "the number of epochs", count, "be at least 0");
  return core_->epoch_loop.toward({.epochs = static_cast<double>(count)});
}

detail::LoopRange<const int> Job::effective_epochs(double count) {
  require(count >= 0 && std::isfinite(count), "the number of effective epochs", count,
          "be finite and at least 0");
  return core_->epoch_loop.toward({.epochs = count, .effective = true});
}

void Job::once(const std::string& name, const std::function<void()>& action) {
  core_->stops.check_alive();
  require_plain_name("the name given to job.once", name);
  core_->once.run(name, action);
}

void Job::checkpoint() {
  core_->stops.check_alive();
  const bool after_training =
      core_->position.at_rest() && !core_->replay.rerunning() && !core_->replay.awaits_once();
  const bool outside = !core_->position.in_loop() && core_->stops.phase() == Phase::kBetweenSteps &&
                       (after_training || core_->marks.frozen() || !core_->position.any_begun());
  if (!outside || rank() != 0) return core_->stops.request_checkpoint();
  // No loop would bring a later chance, so it takes the states as they are.
  const bool marked = core_->marks.source() == Marks::Source::kCopy;
  if (marked) core_->marks.reach({});
  core_->checkpointer.save_live_in_background();
  if (marked) core_->marks.set_at_rest({});
}

void Job::request_stop() {
  core_->process.stop_requested = true;
}

void Job::finish(const std::string& reason) {
  // If the code that is running again had asked for it before, the checkpoint would say so.
  if (core_->replay.rerunning()) return;
  core_->process.finish_requested =
      reason.empty() ? "no reason given" : reason.substr(0, kMaxReasonBytes);
  core_->checkpointer.note_finish(core_->process.finish_requested);
}

void Job::scalar(std::string_view name, double value) {
  core_->telemetry.add_scalar(name, value, core_->stops.current_step());
}

TraceScope Job::scope(std::string_view name) const {
  return {core_->telemetry.tracer(), name};
}

MemoryWatch Job::watch_memory(const std::string& name, std::function<std::uint64_t()> bytes) {
  require_plain_name("the name given to job.watch_memory", name);
  require(bytes != nullptr, "the function given to job.watch_memory", "empty", "be callable");
  return MemoryWatch(core_->telemetry.watch_memory(name, std::move(bytes)));
}

void Job::print_line(fmt::string_view format, fmt::format_args args) const {
  if (rank() != 0) return;
  const std::string line = fmt::vformat(format, args) + '\n';
  core_->telemetry.clear_progress();
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fflush(stdout);
}

}  // namespace limber
