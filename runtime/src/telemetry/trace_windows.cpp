#include "telemetry/trace_windows.hpp"

#include <algorithm>

#include "limber/base/internal/check.hpp"
#include "limber/metrics/internal/cuda_driver.hpp"

namespace limber {
namespace {

const char* span_name(Activity part) {
  switch (part) {
    case Activity::kData:
      return "data wait";
    case Activity::kCompute:
      return "micro-batch";
    case Activity::kSync:
      return kReduceSpan;
    default:
      return "update";
  }
}

std::string step_name(std::int64_t step) {
  return fmt::format("{}{}", kStepSpanPrefix, step);
}

bool traces_this_rank(const JobContext& job) {
  const std::vector<std::int64_t>& ranks = job.settings.trace.ranks;
  return ranks.empty() || std::ranges::count(ranks, job.plane.rank()) > 0;
}

}  // namespace

TraceWindows::TraceWindows(const JobContext& job, Tracer& tracer)
    : job_(job),
      tracer_(tracer),
      output_(job, {"trace", "trace", std::string(kTraceExtension)},
              ScheduledOutput::schedule_in(job.settings.trace), job.settings.trace.dir,
              traces_this_rank(job)),
      enabled_(output_.schedule().any() || tracer.nvtx().attached()) {
  const Settings::Trace& settings = job.settings.trace;
  require(!settings.nsight || Nvtx::built(), "trace.nsight", true,
          "be false, since Limber was built without the CUDA toolkit");
  if (settings.nsight && !tracer.nvtx().attached()) {
    job.job_log.warn("trace.nsight is on, but no profiler that takes NVTX ranges is attached");
  }
  if (!ScheduledOutput::schedule_in(settings).any()) {
    if (settings.nsight || settings.active != 1 || !settings.ranks.empty()) {
      job.job_log.warn("nothing is traced without trace.every or trace.start_step");
    }
  } else if (!settings.ranks.empty() && std::ranges::max(settings.ranks) >= job.plane.size()) {
    // No error, since the job may grow.
    job.job_log.warn("trace.ranks has rank {}, but the last rank of this launch is {}",
                     std::ranges::max(settings.ranks), job.plane.size() - 1);
  }
}

void TraceWindows::begin_step(std::int64_t step, Clock::time_point now) {
  abandon_step();
  const StepSchedule& schedule = output_.schedule();
  const bool wanted = schedule.covers(step);
  if (open_ && !wanted) {
    gate_profiler(false);
    write(tracer_.close());
  } else if (open_ && last_step_ > 0 && (schedule.ends_window(last_step_) || tracer_.half_full())) {
    write(tracer_.close(now));
  } else if (!open_ && wanted) {
    gate_profiler(true);
    tracer_.open(now);
  }
  open_ = wanted;
  // The fetch that a window's first step waits for begins before it.
  if (schedule.covers(step + 1)) tracer_.warm_up();
  if (!open_ && !tracer_.nvtx().attached()) return;

  step_ = step;
  step_began_ = part_began_ = now;
  part_ = Activity::kData;
  if (!tracer_.nvtx().attached()) return;
  tracer_.nvtx().push_step_part(step_name(step).c_str());
  tracer_.nvtx().push_step_part(span_name(part_));
}

void TraceWindows::enter(Activity part, Clock::time_point now) {
  if (step_ == 0) return;
  tracer_.nvtx().pop_step_part();
  tracer_.add_to_steps(span_name(part_), part_began_, now);
  tracer_.nvtx().push_step_part(span_name(part));
  part_ = part;
  part_began_ = now;
}

void TraceWindows::end_step(Clock::time_point now) {
  if (step_ != 0 && open_) {
    tracer_.add_to_steps(span_name(part_), part_began_, now);
    tracer_.add_to_steps(step_name(step_), step_began_, now);
    if (last_step_ == 0) first_step_ = step_;
    last_step_ = step_;
  }
  abandon_step();
}

void TraceWindows::abandon_step() {
  if (std::exchange(step_, 0) == 0) return;
  tracer_.nvtx().pop_step_part();
  tracer_.nvtx().pop_step_part();
}

void TraceWindows::finish(int exit_code) {
  abandon_step();
  if (std::exchange(open_, false)) {
    gate_profiler(false);
    write(tracer_.close());
  }
  if (exit_code == exit_code::kFinished) output_.warn_if_never_reached();
}

void TraceWindows::write(Trace trace) {
  const std::int64_t last_step = std::exchange(last_step_, 0);
  if (last_step == 0) return;
  if (trace.dropped > 0) {
    job_.log.warn("the trace up to step {} lacks {} spans that did not fit its buffer", last_step,
                  trace.dropped);
  }
  const ControlPlane& plane = job_.plane;
  const TraceOrigin origin{plane.rank(), plane.size(), plane.neighbours().front(),
                           plane.roster().generation};
  const auto held = std::make_shared<const Trace>(std::move(trace));
  output_.write({.first_step = first_step_,
                 .last_step = last_step,
                 .bytes = held->bytes,
                 .encode = [held, origin] { return encode_trace(*held, origin); }});
}

void TraceWindows::gate_profiler(bool open) {
  if (!job_.settings.trace.nsight) return;
  if (open) {
    start_cuda_profiler();
    tracer_.nvtx().open_window();
  } else {
    tracer_.nvtx().close_window();
    stop_cuda_profiler();
  }
}

}  // namespace limber
