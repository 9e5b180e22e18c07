#include "limber/runtime/internal/job_record.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "limber/base/error.hpp"
#include "limber/metrics/internal/profile_json.hpp"

template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) {
    out = value ? json(*value) : json();
  }
  static void from_json(const json& in, std::optional<T>& value) {
    value = in.is_null() ? std::nullopt : std::optional(in.get<T>());
  }
};

namespace limber {

// A field that an older checkpoint lacks takes its default.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(NoiseRecord, grad_sqr_sum, sample_var_sum, weight,
                                                observations)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(OrderRecord, seed, number, size, position)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(LoaderRecord, dataset_size, passes_done, position,
                                                effective_samples, section, shuffle, batch_size,
                                                initial_batch_size, reference_batch_size,
                                                max_batch_size, max_local_batch_size, noise,
                                                steps_per_epoch, order, memory_cap)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(ResumePoint, section, event)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(JobRecord, seed, step, samples, progress, epoch,
                                                epoch_begun, launches, skipped_in_a_row,
                                                finish_reason, section, resume_point, inexact,
                                                last_finite_step, done_once, initial_states,
                                                loaders, gradient_bytes)

double NoiseRecord::grad_sqr() const {
  return weight > 0 ? std::max(0.0, grad_sqr_sum / weight) : 0;
}

double NoiseRecord::grad_var(std::int64_t batch_size) const {
  const double divisor = weight * static_cast<double>(batch_size);
  return divisor > 0 ? std::max(0.0, sample_var_sum / divisor) : 0;
}

std::int64_t LoaderRecord::left_of(std::int64_t wanted) const {
  const std::optional<std::int64_t> size = pass_size();
  return size ? std::clamp<std::int64_t>(*size - position, 0, wanted) : wanted;
}

void LoaderRecord::use(std::int64_t samples) {
  position += samples;
  if (!order) return;
  for (order->position += samples; order->position > order->size; ++order->number) {
    order->position -= std::exchange(order->size, *dataset_size);
  }
}

void LoaderRecord::grow_to(std::int64_t size) {
  // The effective epochs that are done stay done.
  if (!steps_per_epoch && dataset_size > 0 && size != dataset_size) {
    effective_samples =
        effective_samples / static_cast<double>(*dataset_size) * static_cast<double>(size);
  }
  dataset_size = size;
  if (order && order->position == 0) order->size = size;
}

std::string encode_job_record(const JobRecord& record) {
  nlohmann::json json = record;
  json["profile"] = profile_to_json(record.profile);
  json["steadied_rows"] = profile_to_json(record.costs.steadied_rows);
  json["irregular_rows"] = profile_to_json(record.costs.irregular_rows);
  json["longest_burst"] = record.costs.longest_burst;
  return json.dump(1, ' ', false, nlohmann::json::error_handler_t::replace);
}

JobRecord decode_job_record(std::string_view json) {
  try {
    const auto parsed = nlohmann::json::parse(json);
    auto record = parsed.get<JobRecord>();
    record.profile = profile_from_json(parsed.at("profile"));
    record.costs.steadied_rows = profile_from_json(parsed.value("steadied_rows", nlohmann::json()));
    record.costs.irregular_rows =
        profile_from_json(parsed.value("irregular_rows", nlohmann::json()));
    record.costs.longest_burst = parsed.value("longest_burst", 0.0);
    return record;
  } catch (const nlohmann::json::exception& error) {
    throw Error(fmt::format("state \"{}\" is malformed: {}", kJobRecordState, error.what()));
  }
}

}  // namespace limber
