#pragma once

#include <torch/optim/optimizer.h>

#include <cmath>
#include <string>
#include <vector>

#include "limber/runtime/internal/adapter.hpp"

namespace limber {

/// A group's first learning rate, which the code now gives otherwise than when it was saved.
struct EditedRate {
  std::size_t group = 0;
  bool late = false;
  double was = 0;  ///< NaN in an old checkpoint.
  double in_code = 0;
  double saved = 0;  ///< The current rate at the load.
};

/// Follows edited rates until they take effect, and warns of those that have not at the first
/// update.
class EditedRates {
 public:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;

  EditedRates(Job& job, std::string model, const Groups& groups)
      : runtime_(job), model_(std::move(model)), groups_(groups) {}

  void add(const EditedRate& edit) { watched_.push_back({edit, edit.saved, edit.saved}); }

  /// At the start of a loop or a step. Returns the edits that need no more watching.
  std::vector<EditedRate> enter_loop() {
    const bool ends_set_up = std::exchange(in_set_up_, false);
    return settle([&](Watched& edit, double rate) {
      edit.at_step_start = rate;
      if (!ends_set_up || edit.late) return false;
      if (rate != edit.saved) return true;
      if (!std::isnan(edit.was)) return false;
      // The difference may be a schedule's.
      runtime_.job_log().info(
          "model \"{}\", parameter group {}: the job goes on from the saved learning rate, {}; "
          "if the code's {} is meant to replace it, {}",
          model_, edit.group, edit.saved, edit.in_code, advice(edit));
      return true;
    });
  }

  /// Returns the edits that have taken effect.
  std::vector<EditedRate> before_update() {
    return settle([this](Watched& edit, double rate) {
      const bool set = rate == edit.in_code || edit.at_step_start == edit.in_code;
      if (set || follows_code(edit, rate)) return true;
      edit.at_last_update = rate;
      if (std::exchange(edit.reported, true)) return false;
      runtime_.job_log().warn(
          "model \"{}\", parameter group {}: the learning rate in the code was {} and is now {}, "
          "but the job goes on from the saved one, {}; to apply the new one, {}",
          model_, edit.group, edit.was, edit.in_code, edit.saved, advice(edit));
      return false;
    });
  }

 private:
  struct Watched : EditedRate {
    double at_last_update = 0;
    double at_step_start = 0;
    bool reported = false;
  };

  // A schedule that is computed from the code's rate jumps by about the edit's factor, while one
  // that multiplies the current rate moves by a factor of its own.
  static bool follows_code(const Watched& edit, double rate) {
    const double edited_by = std::log(edit.in_code / edit.was);
    if (!edit.reported && rate != edit.at_step_start) {
      const double moved_by = std::log(rate / edit.at_step_start);
      return !(std::abs(moved_by) < std::abs(moved_by - edited_by));  // a rate of 0 says nothing
    }
    // A drop between steps may be large, and a plateau's half or tenth may be the edit's exactly.
    const double miss = std::abs(std::log(rate / edit.at_last_update) - edited_by);
    return miss < std::abs(edited_by) / 4 && (edit.reported || miss > 1e-9);
  }

  static std::string advice(const EditedRate& edit) {
    const std::string call =
        fmt::format("optimizer.param_groups()[{}].options().set_lr({});", edit.group, edit.in_code);
    if (edit.late) return "set it in an epoch that is yet to begin, as in if (epoch == N) " + call;
    return fmt::format(
        "set it after making the TorchModel, as in job.once(\"rate {}\", [&] {{ {} }})",
        edit.in_code, call);
  }

  template <class Judge>
  std::vector<EditedRate> settle(const Judge& is_settled) {
    std::vector<EditedRate> settled;
    for (Watched& edit : std::exchange(watched_, {})) {
      if (edit.group >= groups_.size()) continue;
      if (is_settled(edit, groups_[edit.group].options().get_lr())) {
        settled.push_back(static_cast<const EditedRate&>(edit));
      } else {
        watched_.push_back(edit);
      }
    }
    return settled;
  }

  JobView runtime_;
  std::string model_;
  const Groups& groups_;
  std::vector<Watched> watched_;
  bool in_set_up_ = true;
};

}  // namespace limber
