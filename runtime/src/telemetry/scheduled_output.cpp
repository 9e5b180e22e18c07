#include "telemetry/scheduled_output.hpp"

#include "limber/base/internal/files.hpp"
#include "limber/metrics/internal/history.hpp"
#include "limber/metrics/internal/output_files.hpp"

namespace limber {
namespace {

std::string steps_text(std::int64_t first, std::int64_t last) {
  return first == last ? fmt::format("step {}", last) : fmt::format("steps {} to {}", first, last);
}

std::string schedule_text(const StepSchedule& schedule) {
  std::string text = schedule.last > 0 ? steps_text(schedule.first, schedule.last) : "";
  if (schedule.every == 0) return text;
  return fmt::format("{}{}{} in every {} steps", text, text.empty() ? "" : " and ", schedule.active,
                     schedule.every);
}

}  // namespace

ScheduledOutput::ScheduledOutput(const JobContext& job, Kind kind, StepSchedule schedule,
                                 const std::string& folder, bool chosen)
    : job_(job),
      kind_(std::move(kind)),
      schedule_(schedule),
      folder_(job.directory / folder),
      queue_(job.log) {
  // A file, not the checkpoint, remembers the window: a crash may take the job back before it.
  if (schedule.last > 0 && !job.directory.empty()) {
    done_marker_ = job.directory / kHistoryFolder /
                   fmt::format("{}-{}-{}.done", kind_.section, schedule.first, schedule.last);
    std::error_code unreadable;
    const bool done = std::filesystem::exists(done_marker_, unreadable);
    if (!done && job.record.step >= schedule.last) {
      job.job_log.warn("{}.end_step is {}, but the job is past it, after step {}", kind_.section,
                       schedule.last, job.record.step);
    }
    if (done || job.record.step >= schedule.last) schedule_.first = schedule_.last = 0;
  }
  if (schedule_.any()) {
    job.job_log.info("{}s of {} go to {}", kind_.noun, schedule_text(schedule_), folder_.string());
  }
  if (!chosen) schedule_ = {};
}

void ScheduledOutput::write(File file) {
  const std::string what =
      fmt::format("the {} of {}", kind_.noun, steps_text(file.first_step, file.last_step));
  const bool ends_window = file.last_step == schedule_.last && file.folder_suffix.empty();
  auto task = [what, encode = std::move(file.encode), extension = kind_.extension,
               home = job_.directory,
               folder = folder_ / fmt::format("step_{}{}", file.last_step, file.folder_suffix),
               stem = fmt::format("rank{}", job_.plane.rank()),
               marker = ends_window ? done_marker_ : std::filesystem::path()] {
    if (!home.empty() && !exists(home)) throw Error(home.string() + " was moved or deleted");
    const std::filesystem::path path = write_unused_name(folder, stem, extension, encode());
    if (!marker.empty()) {
      make_folders(marker.parent_path());
      replace_file(marker, "", {.durable = false});
    }
    return fmt::format("wrote {} to {}", what, path.string());
  };
  queue_.submit(what, file.bytes, std::move(task));
}

void ScheduledOutput::warn_if_never_reached() const {
  const std::int64_t step = job_.record.step;
  if (schedule_.first > step) {
    job_.log.warn("the job finished at step {}, before {}.start_step, {}: no {} was taken there",
                  step, kind_.section, schedule_.first, kind_.noun);
  }
  if (schedule_.every > 0 && schedule_.every - schedule_.active >= step) {
    job_.log.warn("the job finished at step {}, and {}.every is {}: no {} was taken for it", step,
                  kind_.section, schedule_.every, kind_.noun);
  }
}

}  // namespace limber
