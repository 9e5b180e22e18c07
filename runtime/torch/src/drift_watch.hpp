#pragma once

#include <fmt/ranges.h>

#include <bit>
#include <string>
#include <vector>

#include "exchange.hpp"
#include "tensors.hpp"

namespace limber {

/// Names a parameter that the forward pass changes differently on each rank. Autograd's version
/// counters tell which are changed at all, so only those are hashed, in steps 2, 4, 8 and so on.
class DriftWatch final : public StepCompanion {
 public:
  DriftWatch(Job& job, std::string model, const NamedTensors& parameters)
      : runtime_(job), model_(std::move(model)) {
    for (const auto& [name, parameter] : parameters) watched_.push_back({name, parameter});
  }

  void begin_micro_batch(StepView step) override {
    for (Watched& each : watched_) {
      each.version = each.parameter._version();
      if (step.is_first() && each.changed && is_due()) each.hash = hash_of(each.parameter);
    }
  }

  void end_micro_batch(StepView /*step*/) override {
    for (Watched& each : watched_) {
      each.changed = each.changed || each.parameter._version() != each.version;
    }
  }

  bool reduce(StepView step) override {
    if (is_due()) compare(step.number());
    ++steps_;
    return true;
  }

  void accept_step() override {}
  void roll_back() override {}

 private:
  struct Watched {
    std::string name;
    at::Tensor parameter;
    std::int64_t version = 0;
    bool changed = false;
    std::size_t hash = 0;  // at the step's start, if it had been changed before
  };

  static std::size_t hash_of(const at::Tensor& tensor) {
    std::string bytes;
    pack(tensor, bytes);
    return std::hash<std::string>()(bytes);
  }

  [[nodiscard]] bool is_due() const { return std::has_single_bit(steps_); }

  void compare(std::int64_t step) {
    std::string own;
    for (const Watched& each : watched_) own += detail::to_bytes(each.hash);
    const std::vector<std::string> all =
        gather_from_ranks(runtime_.plane(), "the comparison of changed parameters", own);
    std::vector<std::string> names;
    std::size_t offset = 0;
    for (const Watched& each : std::exchange(watched_, {})) {
      const auto differs = [&](const std::string& other) {
        return other.compare(offset, sizeof(each.hash), own, offset, sizeof(each.hash)) != 0;
      };
      std::ranges::any_of(all, differs) ? names.push_back(each.name) : watched_.push_back(each);
      offset += sizeof(each.hash);
    }
    if (names.empty()) return;
    runtime_.job_log().warn(
        "model \"{}\": the forward pass changes {} differently on each rank, so their weights have "
        "drifted apart by step {}; say how the changes combine, as in TorchOptions{{.merge = "
        "{{{{\"{}\", limber::Merge::kMean}}}}}}",
        model_, fmt::join(names, ", "), step, names.front());
  }

  JobView runtime_;
  std::string model_;
  std::vector<Watched> watched_;
  std::uint64_t steps_ = 0;
};

}  // namespace limber
