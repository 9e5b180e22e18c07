#include <fmt/core.h>

#include "limber/base/error.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

JobRecord read_job_record(const std::filesystem::path& job_directory) {
  const std::string state(kJobRecordState);
  const CheckpointSurvey survey = survey_checkpoints(job_directory, {.only_state = state});
  if (!survey.refusal.empty()) throw Error(survey.refusal);
  if (!survey.newest) throw Error(fmt::format("{} has no checkpoint", job_directory.string()));
  if (!survey.newest->states.contains(state)) {
    throw Error(fmt::format("checkpoint {} lacks the state \"{}\"",
                            survey.checkpoints.back().path.string(), state));
  }
  return decode_job_record(survey.newest->states.at(state));
}

}  // namespace limber
