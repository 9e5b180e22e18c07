#pragma once

#include <ATen/core/Tensor.h>

#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "optimizer_driver.hpp"
#include "saved_groups.hpp"

namespace limber {

/// An optimizer's groups, its state by parameter index, and its scheduler's count. The format holds
/// no address, and for LibTorch's own optimizers' moments does not change with its version.
class OptimizerState {
 public:
  OptimizerState(const CodecContext& context, const std::string& model, ModuleState& module,
                 OptimizerDriver& driver, torch::optim::LRScheduler* scheduler);

  void end_construction() { groups_.end_construction(); }
  /// Call before the module's state or this one is used, if the trainer's code has run since.
  /// Restores the late groups that it has added.
  void catch_up();
  void enter_loop();
  /// Before a step's gradient is used. Throws if a saved group is still missing.
  void require_whole();
  void before_update() { groups_.before_update(); }
  /// After an update, which may have made entries in the optimizer's state().
  void check_savable();

  void save(std::ostream& out);
  void load(std::istream& in);

 private:
  struct Header {
    std::uint32_t format = 0;
    std::string kind;
    std::vector<std::size_t> sizes;  // of the groups
    std::uint64_t early = 0;         // groups that are not late
    bool by_subclass = false;        // a SubclassState follows the groups, which have no fields

    [[nodiscard]] std::string outline() const;
  };

  // The rest of a state, from a late group that only the program can add.
  struct Awaited {
    Header header;
    std::size_t group = 0;
    std::string bytes;
  };

  [[nodiscard]] Header present_header() const;
  [[nodiscard]] CodecContext context_with_parameters(std::size_t groups) const;
  void save_parameter(const Header& header, const at::Tensor& parameter, std::ostream& out) const;
  void load_parameter(const Header& header, const at::Tensor& parameter, std::istream& in);
  void load_groups(const Header& header, std::size_t from, std::istream& in);
  void withhold_late_entries();
  void release_entries();

  CodecContext context_;
  JobView runtime_;
  std::string model_;
  ModuleState& module_;
  OptimizerDriver& driver_;
  torch::optim::Optimizer& optimizer_;
  torch::optim::LRScheduler* scheduler_;
  SavedGroups groups_;
  std::optional<Awaited> awaited_;
  // add_param_group refuses a parameter that has state, so it stays here while that may run again.
  std::vector<std::pair<void*, std::unique_ptr<torch::optim::OptimizerParamState>>> withheld_;
  bool withholds_ = false;
  bool checked_ = false;
};

}  // namespace limber
