#include "limber/runtime/internal/planning.hpp"

#include <algorithm>

#include "batch/irregular_time.hpp"
#include "batch/step_costs.hpp"

namespace limber {

ProfileTable corrected_profile(const JobRecord& record) {
  return with_irregular_time(steadied_profile(record), record.costs.irregular_rows);
}

FitResult fit_job(const JobRecord& record, FitOptions options) {
  if (!options.gradient_bytes) options.gradient_bytes = record.gradient_bytes;
  return fit_model(corrected_profile(record), options);
}

BatchLimits recorded_limits(const LoaderRecord& loader) {
  // Steps larger than a pass would all be short, and none of them timed. Nor should one hold a
  // sample twice.
  const std::int64_t smallest = loader.initial_batch_size;
  const std::int64_t asked = loader.max_batch_size.value_or(smallest);
  const std::int64_t largest =
      std::min({asked, loader.pass_size().value_or(asked), loader.dataset_size.value_or(asked)});
  std::optional<std::int64_t> cap = loader.max_local_batch_size;
  if (loader.memory_cap) cap = std::min(*loader.memory_cap, cap.value_or(*loader.memory_cap));
  return {loader.reference_batch_size, smallest, std::max(smallest, largest), cap,
          Accumulation::kOnlyOverCap};
}

}  // namespace limber
