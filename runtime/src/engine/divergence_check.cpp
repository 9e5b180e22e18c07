#include "engine/divergence_check.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "limber/checkpoint/internal/checksum.hpp"

namespace limber {
namespace {

constexpr const char* kTag = "the comparison of tracked states";
constexpr std::int64_t kGrowthOfGaps = 8;
constexpr std::size_t kMostNames = 10;

}  // namespace

DivergenceCheck::DivergenceCheck(const JobContext& job, const StateRegistry& states)
    : job_(job),
      states_(states),
      enabled_(job.plane.size() > 1 && job.settings.check.divergence != "off") {}

bool DivergenceCheck::take_due(std::int64_t last_saved_step) {
  const std::int64_t step = job_.record.step;
  const bool early = step - first_step_ >= due_after_steps_;
  if (!enabled_ || !(early || last_saved_step > compared_at_)) return false;
  if (bytes_ == 0) bytes_ = states_.size();
  if (!time_.affords(bytes_)) return false;
  if (early) due_after_steps_ = kGrowthOfGaps * (step - first_step_);
  compared_at_ = step;
  return true;
}

std::string DivergenceCheck::compare() {
  if (!enabled_) return "";
  const Clock::time_point began = Clock::now();
  Hashes own;
  Checksum whole;
  states_.for_each_tracked([&](const TrackedState& state) {
    if (state.options.may_differ || named_.contains(state.name)) return;
    whole.add(detail::to_bytes(own[state.name] = state.hash()));
  });
  bytes_ = states_.size();
  const std::vector<std::string> all = job_.plane.allgather(kTag, detail::to_bytes(whole.value()));
  time_.charge(bytes_, began);
  compared_at_ = job_.record.step;

  const auto other = std::ranges::find_if(all, [&](const auto& hash) { return hash != all[0]; });
  if (other == all.end()) return "";
  std::string message = describe_difference(static_cast<int>(other - all.begin()), own);
  if (message.empty() || job_.settings.check.divergence == "error") return message;
  job_.job_log.warn("{}", message);
  return "";
}

std::string DivergenceCheck::describe_difference(int rank, const Hashes& own) {
  const auto hashes_of = [&](int root) -> Hashes {
    return nlohmann::json::parse(job_.plane.broadcast(kTag, nlohmann::json(own).dump(), root));
  };
  const Hashes first = hashes_of(0);
  std::vector<std::string> names;
  for (const auto& [name, hash] : hashes_of(rank)) {
    const auto found = first.find(name);
    if (found == first.end() || found->second == hash) continue;
    named_.insert(name);
    if (names.size() < kMostNames) names.push_back(name);
  }
  if (names.empty()) return "";
  return fmt::format(
      "after step {}, state \"{}\" differs between ranks 0 and {}, and a restart gives all ranks "
      "one "
      "value; change it only by what all ranks share, such as reduced gradients or the result of "
      "job.group().allreduce, or track it with {{.may_differ = true}}",
      job_.record.step, fmt::join(names, "\", \""), rank);
}

}  // namespace limber
