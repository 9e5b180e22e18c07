#include "limber/checkpoint/internal/survey.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "health.hpp"
#include "layout.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "read_retry.hpp"

namespace limber {
namespace {

using checkpoint::Path;
using StateFilter = std::function<bool(const std::string&)>;

bool was_pruned(FileSystem& files, const CheckpointReport& report) {
  // Where reads fail, a stale handle can make a folder seem to be missing.
  if (report.health == CheckpointHealth::kUnreadable) {
    const auto names =
        checkpoint::retry_read([&] { return files.list(report.path.parent_path()); });
    return std::ranges::count(names, report.path.filename().string()) == 0;
  }
  return !checkpoint::retry_read([&] { return files.exists(report.path); });
}

std::string refusal_at(const CheckpointReport& report) {
  if (report.health == CheckpointHealth::kNewerFormat) {
    return fmt::format("cannot read {}: {}", report.path.string(), report.problem);
  }
  return fmt::format(
      "the checkpoint {} is unreadable ({}). It may well be good, so no older one was used and "
      "nothing was deleted. Try again once the storage works, or move it away to give it up",
      report.path.string(), report.problem);
}

/// Nothing if a checkpoint that might have been the one to resume from was pruned meanwhile.
std::optional<CheckpointSurvey> try_survey(const Path& job_directory, bool verify_all,
                                           const StateFilter& keeps, FileSystem& files) {
  const Path folder = checkpoint::checkpoints_folder(job_directory);
  CheckpointSurvey survey;
  bool decided = false;
  const auto wanted = [&](const std::string& name) { return !decided && keeps(name); };
  for (const checkpoint::CheckpointId& id : checkpoint::list_checkpoints(files, job_directory)) {
    if (decided && !verify_all) break;
    CheckpointReport report{
        .path = folder / id.name(), .generation = id.generation, .step = id.step};
    auto contents = checkpoint::examine(files, report, wanted);
    if (!contents && was_pruned(files, report)) {
      if (!decided) return std::nullopt;
      continue;
    }
    if (!decided && report.health != CheckpointHealth::kDamaged) {
      decided = true;
      if (contents) {
        survey.newest = std::move(contents->snapshot);
      } else {
        survey.refusal = refusal_at(report);
      }
    }
    survey.checkpoints.push_back(std::move(report));
  }
  if (!decided && !survey.checkpoints.empty()) {
    survey.refusal = fmt::format(
        "every checkpoint in {} is damaged (the newest: {}); nothing was deleted. Restore one, or "
        "move the folder away to start afresh",
        folder.string(), survey.checkpoints.front().problem);
  }
  return survey;
}

CheckpointSurvey survey_job(const Path& job_directory, bool verify_all, const StateFilter& keeps,
                            FileSystem& files) {
  constexpr int kMaxAttempts = 1000;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    if (auto survey = try_survey(job_directory, verify_all, keeps, files))
      return std::move(*survey);
  }
  throw Error(fmt::format("the checkpoints in {} are replaced faster than they can be opened",
                          job_directory.string()));
}

}  // namespace

CheckpointSurvey survey_checkpoints(const Path& job_directory, const SurveyOptions& options,
                                    FileSystem& files) {
  const auto keeps = [&options](const std::string& name) {
    return !options.only_state || name == *options.only_state;
  };
  return survey_job(job_directory, options.verify_all, keeps, files);
}

CheckpointSurvey survey_job_or_checkpoint(const Path& path, const StateFilter& wanted) {
  FileSystem& files = FileSystem::real();
  if (!is_folder(path)) return {};
  if (!checkpoint::has_checkpoint_files(files, path)) return survey_job(path, false, wanted, files);
  try {
    auto contents =
        checkpoint::retry_read([&] { return checkpoint::read_folder(files, path, wanted); });
    const CheckpointReport report{.path = path,
                                  .step = contents.snapshot.step,
                                  .bytes = contents.bytes,
                                  .states = contents.names};
    return {.checkpoints = {report}, .newest = std::move(contents.snapshot)};
  } catch (const Error& error) {
    return {.refusal = fmt::format("cannot read {}: {}", path.string(), error.what())};
  }
}

std::optional<std::int64_t> newest_checkpoint_step(const Path& job_directory) {
  const auto ids = checkpoint::list_checkpoints(FileSystem::real(), job_directory);
  return ids.empty() ? std::nullopt : std::optional(ids.front().step);
}

std::optional<CheckpointStamp> newest_checkpoint_stamp(const Path& job_directory) {
  // It may be pruned between the listing and the look at its time.
  for (std::optional<checkpoint::CheckpointId> failed;;) {
    const auto ids = checkpoint::list_checkpoints(FileSystem::real(), job_directory);
    if (ids.empty()) return std::nullopt;
    const checkpoint::CheckpointId& id = ids.front();
    const Path path = checkpoint::checkpoints_folder(job_directory) / id.name();
    std::error_code error;
    const auto time = std::filesystem::last_write_time(path, error);
    if (!error) return {{id.generation, id.step, std::chrono::file_clock::to_sys(time)}};
    if (std::exchange(failed, id) == id)
      throw_system_error("examine " + path.string(), error.value());
  }
}

}  // namespace limber
