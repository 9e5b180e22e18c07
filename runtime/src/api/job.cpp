#include "limber/runtime/job.hpp"

#include <cmath>
#include <cstdio>

#include "common/names.hpp"
#include "engine/job_core.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

constexpr std::size_t kMaxReasonBytes = 1000;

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
  const bool caught_up = core_->position.caught_up();
  if (caught_up) core_->states.note_caught_up();
  const bool had_ended = core_->states.ended().contains(name);
  core_->checkpointer.reserve(name, core_->states.add(state));
  if (had_ended && !caught_up && !state->restored && !options.optional) {
    core_->job.job_log.warn(
        "state \"{}\" starts afresh: its handle had ended before the checkpoint", name);
  }
  return {state, state->restored};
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
  if (!core_->position.once(name, action)) return;
  // After the last loop no other save would record it. The newest checkpoint must still hold a
  // model whose handle has ended.
  if (core_->position.at_rest() && core_->stops.phase() == Phase::kBetweenSteps) {
    core_->checkpointer.save(fmt::format("job.once(\"{}\")", name), core_->states.ended());
  }
}

void Job::checkpoint() {
  core_->stops.check_alive();
  core_->stops.request_checkpoint();
}

void Job::request_stop() {
  core_->process.stop_requested = true;
}

void Job::finish(const std::string& reason) {
  core_->process.finish_requested =
      reason.empty() ? "no reason given" : reason.substr(0, kMaxReasonBytes);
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
