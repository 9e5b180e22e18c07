#pragma once

#include <torch/optim/optimizer.h>

#include <cmath>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "saved_state.hpp"
#include "subclass_state.hpp"

namespace limber {

/// A parameter group's options, as far as their class lets them be read.
struct GroupSettings {
  std::string options;  ///< All but the rate. Empty if they have no serialize().
  double rate = NAN;    ///< NaN if they have no get_lr().

  static GroupSettings of(const CodecContext& context,
                          const torch::optim::OptimizerOptions& options) {
    GroupSettings settings{.rate = rate_of(options).value_or(NAN)};
    const auto copy = options.clone();
    if (!std::isnan(settings.rate)) copy->set_lr(0);
    if (auto archive = archive_of(*copy)) {
      std::ostringstream bytes;
      ArchiveWriter({context.job, context.device}, bytes).write(*archive);
      settings.options = std::move(bytes).str();
    }
    return settings;
  }

  void apply(const CodecContext& context, torch::optim::OptimizerOptions& target) const {
    if (!options.empty()) {
      std::istringstream bytes(options);
      auto archive = ArchiveReader({context.job, context.device}, bytes).read_archive();
      target.serialize(archive);
    }
    if (!std::isnan(rate)) target.set_lr(rate);
  }

  void serialize(auto& archive) { archive(options, rate); }
};

struct GroupRecord {
  GroupSettings current;
  GroupSettings first;             ///< As the code gave them; unknown for a late group.
  std::vector<std::string> names;  ///< Of a late group's parameters.

  void serialize(auto& archive) { archive(current, first, names); }
};

/// Saves and restores an optimizer's parameter groups and their options, but not their state.
///
/// A *late* group is one that was added after the TorchModel was made. The code that added it may
/// run again after a restart or not, so it is put back here, and a second copy of it is merged. So
/// is one that each micro-batch of a step adds.
class SavedGroups {
 public:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;

  SavedGroups(const CodecContext& context, std::string model, const ModuleState& module,
              torch::optim::Optimizer& optimizer)
      : context_(context),
        runtime_(context.job),
        model_(std::move(model)),
        module_(module),
        optimizer_(optimizer),
        groups_(optimizer.param_groups()) {
    for (const auto& group : groups_) first_.push_back(GroupSettings::of(context, group.options()));
  }

  /// The number of groups that are not late.
  [[nodiscard]] std::size_t early() const { return first_.size(); }

  [[nodiscard]] GroupRecord record(std::size_t at) const {
    GroupRecord record{GroupSettings::of(context_, groups_[at].options())};
    if (at < early()) {
      record.first = first_[at];
    } else {
      record.names = names_in(groups_[at]);
    }
    return record;
  }

  /// Before the groups of a state that has `count` of them, of which `saved_early` are not late.
  void begin_load(std::size_t count, std::size_t saved_early) {
    // Otherwise the program has been given another group, which starts afresh.
    if (!in_construction_ || runtime_.regrouped()) {
      while (groups_.size() > count) groups_.pop_back();
    }
    if (in_construction_ && groups_.size() <= count) first_.resize(std::min(early(), saved_early));
  }

  /// Adds a late group, unless only the program can say what its parameters or options are.
  bool rebuild(const GroupRecord& record) {
    std::vector<at::Tensor> parameters;
    parameters.reserve(record.names.size());
    for (const std::string& name : record.names) parameters.push_back(module_.find(name));
    if (record.current.options.empty() || !std::ranges::all_of(parameters, &at::Tensor::defined)) {
      return false;
    }
    groups_.emplace_back(std::move(parameters), optimizer_.defaults().clone());
    return true;
  }

  void restore(std::size_t at, GroupRecord record) {
    if (!record.names.empty()) {
      const auto listing = [at](const std::vector<std::string>& names) {
        return fmt::format("parameter group {} of {}", at, fmt::join(names, ", "));
      };
      expect_same(listing(record.names), listing(names_in(groups_[at])));
    }
    if (at < early()) {
      if (in_construction_) compare_with_code(at, record);
      // Options that have been changed in the code apply at once.
      if (first_[at].options != record.first.options) record.current.options.clear();
    }
    record.current.apply(context_, groups_[at].options());
  }

  /// The program's copy takes the restored one's place, since it may keep a reference to it.
  void merge_repeats() {
    for (std::size_t repeat = groups_.size(); repeat-- > early();) {
      for (std::size_t at = early(); at < repeat; ++at) {
        if (!std::ranges::equal(groups_[at].params(), groups_[repeat].params(),
                                &at::Tensor::is_same)) {
          continue;
        }
        GroupSettings::of(context_, groups_[at].options())
            .apply(context_, groups_[repeat].options());
        groups_[at] = std::move(groups_[repeat]);
        groups_.erase(groups_.begin() + static_cast<std::ptrdiff_t>(repeat));
        break;
      }
    }
  }

  void end_construction() { in_construction_ = false; }

  /// Says which rates of the code's have been neither taken nor set again since the load.
  void end_set_up() {
    for (const auto& [at, in_code, saved] : std::exchange(new_rates_, {})) {
      if (at >= groups_.size() || groups_[at].options().get_lr() != saved) {
        first_[at].rate = in_code;
        continue;
      }
      const std::string advice = fmt::format(
          "set it after making the TorchModel, as in job.once(\"rate {0}\", [&] {{ "
          "optimizer.param_groups()[{1}].options().set_lr({0}); }})",
          in_code, at);
      if (std::isnan(first_[at].rate)) {  // an old checkpoint, in which it may be a schedule's
        first_[at].rate = in_code;
        runtime_.job_log().info(
            "model \"{}\", parameter group {}: the job goes on from the saved learning rate, {}; "
            "if "
            "the code's {} is meant to replace it, {}",
            model_, at, saved, in_code, advice);
        continue;
      }
      runtime_.job_log().warn(
          "model \"{}\", parameter group {}: the learning rate in the code was {} and is now {}, "
          "but "
          "the job goes on from the saved one, {}; to apply the new one, {}",
          model_, at, first_[at].rate, in_code, saved, advice);
    }
  }

 private:
  struct NewRate {
    std::size_t group;
    double in_code;
    double saved;
  };

  [[nodiscard]] std::vector<std::string> names_in(
      const torch::optim::OptimizerParamGroup& group) const {
    std::unordered_map<const void*, std::string> known;
    for (const auto& [name, tensor] : module_.tensors()) known[tensor.unsafeGetTensorImpl()] = name;
    std::vector<std::string> names;
    for (const at::Tensor& each : group.params())
      names.push_back(known[each.unsafeGetTensorImpl()]);
    return names;
  }

  // A schedule moves the current rate, so only the first tells whether the code has changed.
  void compare_with_code(std::size_t at, const GroupRecord& record) {
    GroupSettings& code = first_[at];
    if (runtime_.regrouped()) {
      code = record.first;
      return;
    }
    if (code.options == record.current.options && !record.first.options.empty()) {
      code.options = record.first.options;
    }
    if (std::isnan(code.rate) || code.rate == record.first.rate ||
        code.rate == record.current.rate) {
      return;
    }
    new_rates_.push_back({at, std::exchange(code.rate, record.first.rate), record.current.rate});
  }

  CodecContext context_;
  JobView runtime_;
  std::string model_;
  const ModuleState& module_;
  torch::optim::Optimizer& optimizer_;
  Groups& groups_;
  std::vector<GroupSettings> first_;
  std::vector<NewRate> new_rates_;
  bool in_construction_ = true;
};

}  // namespace limber
