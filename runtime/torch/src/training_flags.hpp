#pragma once

#include <torch/nn/module.h>

#include <cereal/types/map.hpp>
#include <map>
#include <string>
#include <vector>

#include "saved_state.hpp"
#include "serial.hpp"

namespace limber {

/// Which parameters require a gradient, and which modules are in training mode.
///
/// A restart's set-up sets these as the first launch's did, and cannot know what the loop has made
/// of them since. So the saved values are applied when set-up ends, except where it has ended with
/// another value than it used to: there the program has been changed, and has its way.
class TrainingFlags {
 public:
  TrainingFlags(Job& job, torch::nn::Module& root, const ModuleState& state)
      : job_(job), runtime_(job), state_(state), modules_{{"", &root}} {
    for (const auto& item : root.named_modules("", /*include_self=*/false)) {
      modules_.emplace_back(item.key(), kept_.emplace_back(item.value()).get());
    }
    at_construction_ = live();
  }

  /// What was loaded is not this job's own past.
  void forget_loaded() { flags_.clear(); }

  void end_set_up() {
    if (std::exchange(set_up_, true)) return;
    const bool once_ran = runtime_.once_count() != once_count_;
    Flags flags = live();
    for (auto& [key, flag] : flags) {
      const auto saved = flags_.find(key);
      if (saved != flags_.end() && (runtime_.regrouped() || saved->second.is_usual(flag.value))) {
        flag = saved->second;
      } else if (!once_ran || !has_changed(key, flag)) {  // a later launch skips a job.once
        flag.usual = flag.value ? Usual::kOn : Usual::kOff;
      }
    }
    apply(std::move(flags));
  }

  void begin_step(std::int64_t number) {
    step_ = number;
    modes_in_step_.clear();
    for (const auto& [name, module] : modules_) modes_in_step_.push_back(module->is_training());
  }

  void save(std::ostream& out) const {
    Flags flags = live();
    if (set_up_) {
      for (auto& [key, flag] : flags) {
        if (const auto known = flags_.find(key); known != flags_.end())
          flag.usual = known->second.usual;
      }
      // The code that would end an evaluation in or after a step does not run again.
      const bool unfinished = step_ > job_.steps() || runtime_.after_step();
      for (std::size_t at = 0; unfinished && at < modes_in_step_.size(); ++at) {
        flags[{Kind::kMode, modules_[at].first}].value = modes_in_step_[at];
      }
    } else if (flags_.empty()) {
      std::erase_if(flags, [&](const auto& each) { return !has_changed(each.first, each.second); });
    } else {
      flags = flags_;
    }
    cereal::BinaryOutputArchive archive(out);
    archive(kFormat, flags);
  }

  void load(std::istream& in) {
    cereal::BinaryInputArchive archive(in);
    read_format(archive, kFormat);
    auto flags = read<Flags>(archive);
    set_up_ ? apply(std::move(flags)) : flags_.swap(flags);
  }

 private:
  static constexpr std::uint32_t kFormat = 1;

  enum class Kind : std::uint8_t { kGradient, kMode };
  enum class Usual : std::uint8_t { kOff, kOn, kEither };

  struct Key {
    Kind kind{};
    std::string name;

    friend auto operator<=>(const Key&, const Key&) = default;
    void serialize(auto& archive) { archive(kind, name); }
  };

  struct Flag {
    bool value = false;
    Usual usual = Usual::kEither;  // at the end of set-up

    [[nodiscard]] bool is_usual(bool on) const { return usual != (on ? Usual::kOff : Usual::kOn); }
    void serialize(auto& archive) { archive(value, usual); }
  };

  using Flags = std::map<Key, Flag>;

  [[nodiscard]] Flags live() const {
    Flags flags;
    for (const auto& [name, tensor] : state_.tensors()) {
      if (tensor.is_leaf()) flags[{Kind::kGradient, name}].value = tensor.requires_grad();
    }
    for (const auto& [name, module] : modules_) {
      flags[{Kind::kMode, name}].value = module->is_training();
    }
    return flags;
  }

  [[nodiscard]] bool has_changed(const Key& key, const Flag& flag) const {
    const auto first = at_construction_.find(key);
    return first != at_construction_.end() && first->second.value != flag.value;
  }

  void apply(Flags flags) {
    flags_ = std::move(flags);
    const auto differs = [&](const Key& key, bool value) {
      const auto found = flags_.find(key);
      return found != flags_.end() && found->second.value != value;
    };
    for (const auto& [name, tensor] : state_.tensors()) {
      if (tensor.is_leaf() && differs({Kind::kGradient, name}, tensor.requires_grad())) {
        tensor.set_requires_grad(!tensor.requires_grad());
      }
    }
    // Parents come first, since train() also sets a module's children.
    for (const auto& [name, module] : modules_) {
      if (differs({Kind::kMode, name}, module->is_training()))
        module->train(!module->is_training());
    }
  }

  Job& job_;
  JobView runtime_;
  const ModuleState& state_;
  std::vector<std::pair<std::string, torch::nn::Module*>> modules_;
  std::vector<std::shared_ptr<torch::nn::Module>> kept_;  // in case the trainer replaces one
  std::size_t once_count_ = runtime_.once_count();
  Flags at_construction_;
  Flags flags_;  // as last loaded or applied
  bool set_up_ = false;
  std::int64_t step_ = 0;
  std::vector<bool> modes_in_step_;
};

}  // namespace limber
