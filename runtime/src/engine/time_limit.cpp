#include "engine/time_limit.hpp"

#include "limber/base/internal/files.hpp"

namespace limber {
namespace {

// Left for leaving, on top of the steps and the save.
constexpr double kExitSeconds = 2;
constexpr double kGapsToStop = 3;
constexpr Seconds kEstimateInterval{1};
// A cautious figure, for states that are too small to be worth a probe.
constexpr double kSlowSecondsPerByte = 1 / 50e6;
constexpr std::size_t kProbeBytes = std::size_t{16} << 20;

double probe_seconds_per_byte(const std::filesystem::path& directory) {
  const std::filesystem::path path = directory / ".disk-probe";
  std::string bytes(kProbeBytes, '\0');
  std::uint64_t noise = 1;  // which no file system can compress
  for (char& byte : bytes)
    byte = static_cast<char>((noise = noise * 6364136223846793005 + 1) >> 56);
  const Clock::time_point began = Clock::now();
  try {
    replace_file(path, bytes);
  } catch (const Error&) {
    return kSlowSecondsPerByte;
  }
  const double seconds = seconds_since(began);
  std::error_code ignored;
  std::filesystem::remove(path, ignored);
  return seconds / kProbeBytes;
}

}  // namespace

void TimeLimit::note_gap(double seconds) {
  if (!job_.settings.limit.seconds) return;
  process_.longest_step_seconds = std::max(process_.longest_step_seconds, seconds);
  // An optimizer makes its state in its first step.
  if (job_.plane.rank() == 0 && checkpointer_.enabled() &&
      !std::exchange(measured_after_step_, true)) {
    states_.for_each_tracked([](const TrackedState& state) {
      std::string none;
      std::ignore = state.write_within(none, 0);  // which measures it
    });
    estimate_due_ = {};
  }
  check();
}

void TimeLimit::check() {
  const std::optional<double> limit = job_.settings.limit.seconds;
  if (!limit || process_.stop_requested) return;
  if (job_.plane.rank() == 0 && checkpointer_.enabled() && Clock::now() >= estimate_due_)
    estimate_save();
  if (spare_seconds() > kGapsToStop * process_.longest_step_seconds) return;
  job_.log.info("stopping in time for limit.seconds ({})", *limit);
  process_.stop_requested = true;
}

bool TimeLimit::is_up() const {
  return job_.settings.limit.seconds && spare_seconds() <= 0;
}

// A background save may have to end before the stop's own.
double TimeLimit::spare_seconds() const {
  const double limit = *job_.settings.limit.seconds;
  return limit - seconds_since(process_.launched) - std::min(kExitSeconds, limit / 4) -
         2 * save_seconds_;
}

void TimeLimit::estimate_save() {
  const std::size_t bytes = states_.size();
  if (const auto measured = checkpointer_.seconds_per_byte()) seconds_per_byte_ = measured;
  if (!seconds_per_byte_ && bytes > kProbeBytes) {
    seconds_per_byte_ = probe_seconds_per_byte(job_.directory);
  }
  save_seconds_ = static_cast<double>(bytes) * seconds_per_byte_.value_or(kSlowSecondsPerByte);
  estimate_due_ = deadline_after(kEstimateInterval);
}

}  // namespace limber
