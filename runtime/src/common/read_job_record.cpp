#include "limber/runtime/internal/read_job_record.hpp"

#include <fmt/format.h>

#include "limber/base/error.hpp"

namespace limber {

JobRecord job_record_in(const CheckpointSurvey& survey,
                        const std::filesystem::path& job_directory) {
  if (!survey.refusal.empty()) throw Error(survey.refusal);
  if (!survey.newest) throw Error(fmt::format("{} has no checkpoint", job_directory.string()));
  const auto state = survey.newest->states.find(std::string(kJobRecordState));
  if (state == survey.newest->states.end()) {
    throw Error(fmt::format("the checkpoint of step {} in {} lacks the state \"{}\"",
                            survey.newest->step, job_directory.string(), kJobRecordState));
  }
  return decode_job_record(state->second);
}

JobRecord read_job_record(const std::filesystem::path& job_directory) {
  return job_record_in(
      survey_checkpoints(job_directory, {.only_state = std::string(kJobRecordState)}),
      job_directory);
}

}  // namespace limber
