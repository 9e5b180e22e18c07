#include "telemetry/progress_line.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "launch/settings_reader.hpp"
#include "limber/metrics/internal/wording.hpp"

namespace limber {
namespace {

constexpr double kRedrawSeconds = 0.25;

bool variable_is(const char* name, std::string_view value) {
  const char* const text = std::getenv(name);
  return text != nullptr && text == value;
}

// `limber run` sets the variable when it passes standard error on to a terminal.
bool writes_to_terminal() {
  if (variable_is("TERM", "dumb") || variable_is("LIMBER_TERMINAL", "0")) return false;
  return variable_is("LIMBER_TERMINAL", "1") || isatty(STDERR_FILENO) != 0;
}

// The cursor goes back to the start, where other output will overwrite the line.
void draw(std::string_view text) {
  winsize window{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  const std::string line =
      fmt::format("{}\x1b[K\r", text.substr(0, known ? window.ws_col - 1 : 79));
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace

ProgressLine::ProgressLine(const JobContext& job) : job_(job), on_terminal_(writes_to_terminal()) {
  const bool wanted = job.plane.rank() == 0 && job.settings.log.progress_seconds > 0 &&
                      log_level(job.settings) <= LogLevel::kInfo;
  due_ = wanted ? Clock::time_point::min() : Clock::time_point::max();
}

void ProgressLine::clear() {
  if (std::exchange(drawn_, false)) draw("");
}

void ProgressLine::show(const LoaderRecord& loader, double fraction_done, Clock::time_point now) {
  const std::optional<Pace> pace = meter_.read(fraction_done, now);
  if (pace && on_terminal_) {
    draw(describe(loader, *pace));
    drawn_ = true;
  } else if (pace) {
    job_.log.info("{}", describe(loader, *pace));
  }
  const Seconds interval(on_terminal_ ? kRedrawSeconds : job_.settings.log.progress_seconds);
  due_ = now + std::chrono::duration_cast<Clock::duration>(interval);
}

std::string ProgressLine::describe(const LoaderRecord& loader, const Pace& pace) const {
  std::string text =
      fmt::format("step {}, epoch {}, batch {}, {} samples/s", job_.record.step, job_.record.epoch,
                  loader.batch_size, quantity_text(pace.samples_per_second));
  if (!pace.seconds_left) return text;
  return fmt::format("{}, {:.0f}%, {} left", text, std::floor(100 * pace.fraction_done),
                     duration_text(std::ceil(*pace.seconds_left)));
}

Logger over_progress_line(const Logger& log, LogLevel level) {
  if (!writes_to_terminal() || isatty(STDERR_FILENO) == 0) return log;  // `limber run` erases it
  return {[log](LogLevel severity, std::string_view message) {
            draw("");
            if (severity == LogLevel::kDebug) log.debug("{}", message);
            if (severity == LogLevel::kInfo) log.info("{}", message);
            if (severity == LogLevel::kWarning) log.warn("{}", message);
            if (severity == LogLevel::kError) log.error("{}", message);
          },
          level};
}

}  // namespace limber
