#include "limber/checkpoint/internal/survey.hpp"

#include <fmt/core.h>

#include "folder.hpp"
#include "layout.hpp"
#include "limber/checkpoint/internal/manifest.hpp"

namespace limber {
namespace {

using checkpoint::Path;

/// Fills in the report's verdict, and returns the wanted states of a good checkpoint.
std::optional<Snapshot> examine(FileSystem& files, CheckpointReport& report,
                                const std::function<bool(const std::string&)>& wanted) {
  try {
    checkpoint::FolderContents contents = checkpoint::read_folder(files, report.path, wanted);
    if (contents.snapshot.step != report.step) {
      throw Error(fmt::format("its manifest is that of step {}", contents.snapshot.step));
    }
    report.bytes = contents.bytes;
    report.states = std::move(contents.names);
    return std::move(contents.snapshot);
  } catch (const NewerFormat& error) {
    report.health = CheckpointHealth::kNewerFormat;
    report.problem = error.what();
  } catch (const Error& error) {
    report.health = CheckpointHealth::kDamaged;
    report.problem = error.what();
  }
  return std::nullopt;
}

/// Nothing if a checkpoint that might have been the one to resume from was pruned meanwhile.
std::optional<CheckpointSurvey> try_survey(const Path& job_directory, const SurveyOptions& options,
                                           FileSystem& files) {
  const Path folder = checkpoint::checkpoints_folder(job_directory);
  CheckpointSurvey survey;
  bool decided = false;
  const auto wanted = [&](const std::string& name) {
    return !decided && (!options.only_state || name == *options.only_state);
  };
  for (const checkpoint::CheckpointId& id : checkpoint::list_checkpoints(files, job_directory)) {
    if (decided && !options.verify_all) break;
    CheckpointReport report{
        .path = folder / id.name(), .generation = id.generation, .step = id.step};
    std::optional<Snapshot> snapshot = examine(files, report, wanted);
    if (!snapshot && !files.exists(report.path)) {
      if (!decided) return std::nullopt;
      continue;
    }
    if (!decided && report.health != CheckpointHealth::kDamaged) {
      decided = true;
      survey.newest = std::move(snapshot);
      if (!survey.newest) {
        survey.refusal = fmt::format("cannot read {}: {}", report.path.string(), report.problem);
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

}  // namespace

CheckpointSurvey survey_checkpoints(const Path& job_directory, const SurveyOptions& options,
                                    FileSystem& files) {
  constexpr int kMaxAttempts = 1000;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    if (auto survey = try_survey(job_directory, options, files)) return std::move(*survey);
  }
  throw Error(fmt::format("the checkpoints in {} are replaced faster than they can be opened",
                          job_directory.string()));
}

std::optional<std::int64_t> newest_checkpoint_step(const Path& job_directory) {
  const auto ids = checkpoint::list_checkpoints(FileSystem::real(), job_directory);
  return ids.empty() ? std::nullopt : std::optional(ids.front().step);
}

}  // namespace limber
