#pragma once

#include "limber/checkpoint/internal/survey.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// The record that a job would resume from. Throws an Error that says why if there is none.
JobRecord job_record_in(const CheckpointSurvey& survey, const std::filesystem::path& job_directory);

}  // namespace limber
