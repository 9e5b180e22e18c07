#include "state/held_state.hpp"

#include <fmt/format.h>

#include <random>

#include "limber/checkpoint/internal/checksum.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

HeldState HeldState::of(std::shared_ptr<Snapshot> states) {
  JobRecord record = decode_job_record(states->states.at(std::string(kJobRecordState)));
  states->step = record.step;
  states->epoch = record.epoch;
  states->last_finite_step = record.last_finite_step;

  std::int64_t passes = 0;
  for (const auto& [name, loader] : record.loaders) passes += loader.passes_done;
  const bool exact = record.inexact.empty();
  Standing standing{{record.step, exact ? 1 : 0, record.section, record.epoch, passes,
                     std::ssize(record.done_once), record.finish_reason ? 1 : 0}};
  // Timings differ by rank, and so may whatever an inexact state has caught half done.
  record.profile = {};
  record.costs = {};
  standing.name = fmt::format("{:x}-{:x}", checksum_of(encode_job_record(record)),
                              exact ? 0 : std::random_device()());
  return {std::move(states), std::move(standing)};
}

}  // namespace limber
