#pragma once

#include <fmt/ranges.h>
#include <torch/optim/optimizer.h>

#include <cmath>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "edited_rates.hpp"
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
  GroupSettings first;             ///< As the code gave them; of a late group, only the rate.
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
        module_(module),
        optimizer_(optimizer),
        groups_(optimizer.param_groups()),
        edits_(context.job, std::move(model), groups_) {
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
      record.first.rate = late_.contains(at) ? late_.at(at).first_rate : record.current.rate;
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
    late_[groups_.size() - 1] = {.restored = record.current};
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
    } else {
      const auto [late, is_programs] = late_.try_emplace(at);
      late->second.first_rate = record.first.rate;
      if (is_programs) compare_late(at, rate_in(at), record.current.rate);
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
        // The code that added the copy may have gone on to set the restored one, by its index.
        const auto late = late_.find(at);
        const auto restored =
            late == late_.end() ? std::nullopt : std::exchange(late->second.restored, {});
        if (restored) compare_repeat(at, rate_in(repeat), restored->rate);
        (restored ? *restored : GroupSettings::of(context_, groups_[at].options()))
            .apply(context_, groups_[repeat].options());
        groups_[at] = std::move(groups_[repeat]);
        groups_.erase(groups_.begin() + static_cast<std::ptrdiff_t>(repeat));
        break;
      }
    }
  }

  /// After repeats have been merged and saved groups restored.
  void note_late_groups() {
    late_.erase(late_.lower_bound(groups_.size()), late_.end());
    for (std::size_t at = early(); at < groups_.size(); ++at) {
      const auto [entry, is_new] = late_.try_emplace(at);
      Late& late = entry->second;
      if (is_new) late.first_rate = rate_in(at);
      if (late.restored) late.restored = GroupSettings::of(context_, groups_[at].options());
    }
  }

  void end_construction() { in_construction_ = false; }

  void enter_loop() { take_as_first(edits_.enter_loop()); }

  void before_update() {
    take_as_first(edits_.before_update());
    for (auto& [at, late] : late_) late.restored.reset();
  }

 private:
  struct Late {
    double first_rate = NAN;
    // Of a rebuilt one that the code may add again: as it was before that code ran.
    std::optional<GroupSettings> restored{};
  };

  [[nodiscard]] double rate_in(std::size_t at) const {
    return rate_of(groups_[at].options()).value_or(NAN);
  }

  void take_as_first(const std::vector<EditedRate>& edits) {
    for (const EditedRate& edit : edits) {
      (edit.late ? late_[edit.group].first_rate : first_[edit.group].rate) = edit.in_code;
    }
  }

  // The code's rate is the one that it has set by index, or else the one that it added the copy
  // with.
  void compare_repeat(std::size_t at, double added_with, double saved) {
    const double first = late_.at(at).first_rate;
    const double set = rate_in(at);
    if (set != saved) {
      const bool only_decayed = std::abs(added_with * set / saved - first) <= 1e-9 * first;
      if (!only_decayed) compare_late(at, set, saved);
      return;
    }
    // Setting the saved rate leaves no trace, and is likely where the copy has the default one.
    const bool began_with_default = early() > 0 && first == first_[0].rate;
    if (began_with_default || added_with != rate_of(optimizer_.defaults())) {
      compare_late(at, added_with, saved);
    }
  }

  void compare_late(std::size_t at, double in_code, double saved) {
    const double first = late_.at(at).first_rate;
    if (runtime_.regrouped() || std::isnan(first) || std::isnan(in_code) || in_code == first)
      return;
    edits_.add({.group = at, .late = true, .was = first, .in_code = in_code, .saved = saved});
  }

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
    edits_.add({.group = at,
                .was = record.first.rate,
                .in_code = code.rate,
                .saved = record.current.rate});
    code.rate = record.first.rate;
  }

  CodecContext context_;
  JobView runtime_;
  const ModuleState& module_;
  torch::optim::Optimizer& optimizer_;
  Groups& groups_;
  std::vector<GroupSettings> first_;
  std::map<std::size_t, Late> late_;  // by group
  EditedRates edits_;
  bool in_construction_ = true;
};

}  // namespace limber
