#pragma once

#include "limber/fit/fit.hpp"
#include "limber/fit/goodput.hpp"
#include "limber/runtime/internal/job_record.hpp"

// What the batch controller decides from, for all who plan on a job's behalf and must agree with
// it.
namespace limber {

/// The profile as if it had all been timed at one speed, with irregular time spread evenly.
ProfileTable corrected_profile(const JobRecord& record);

/// Fits that profile. The gradient's size is the job's, unless the options give one.
FitResult fit_job(const JobRecord& record, FitOptions options = {});

/// The batches that the loader may use, within its data and the memory that it has found.
BatchLimits recorded_limits(const LoaderRecord& loader);

}  // namespace limber
