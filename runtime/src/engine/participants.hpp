#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "limber/runtime/gradients.hpp"
#include "limber/runtime/internal/adapter.hpp"
#include "state/state_registry.hpp"

namespace limber {

struct GradientsCore {
  std::unique_ptr<GradientBuffer> buffer;
  GradientOptions options;
  std::size_t size = 0;
};

GradientsCore& core_of(Gradients& gradients);

/// The trainer's objects that take part in steps. They are referred to weakly, so that their
/// destructors need not call back.
class Participants {
 public:
  explicit Participants(StateRegistry& states) : states_(states) {}

  void add(const std::shared_ptr<GradientsCore>& gradients);
  void add(const std::shared_ptr<StepCompanion>& companion);
  /// Returns its id.
  std::int64_t add(const std::string& name, const std::shared_ptr<StepEngine>& loader);

  template <class Action>
  void for_each_gradients(const Action& action) const {
    for_each_alive(gradients_, action);
  }

  template <class Action>
  void for_each_companion(const Action& action) const {
    for_each_alive(companions_, action);
  }

  [[nodiscard]] bool has_loader(const std::string& name) const;
  /// Null if it has ended. Ids count from 1, and are the same on all ranks.
  [[nodiscard]] std::shared_ptr<StepEngine> loader(std::int64_t id) const;

  /// A job may have thousands of loaders, so passes and votes look only at those that are
  /// StepEngine::busy(). A loader says when it becomes so.
  void note_busy(const std::string& name);
  void for_each_busy_loader(const std::function<void(std::int64_t id, StepEngine&)>& action);

  [[nodiscard]] std::uint64_t gradient_bytes() const;
  /// That of the oldest Gradients on the GPU.
  [[nodiscard]] std::optional<void*> device_stream() const;

  /// Before a loop, an epoch or a pass looks at the tracked states.
  void enter_loop() const;
  /// Undoes what a step that will not update has changed.
  void roll_back();

 private:
  template <class Kind, class Action>
  static void for_each_alive(const std::vector<std::weak_ptr<Kind>>& handles,
                             const Action& action) {
    for (const auto& handle : handles) {
      if (const auto alive = handle.lock()) action(*alive);
    }
  }

  StateRegistry& states_;
  std::vector<std::weak_ptr<GradientsCore>> gradients_;
  std::vector<std::weak_ptr<StepCompanion>> companions_;
  std::map<std::int64_t, std::weak_ptr<StepEngine>> loaders_;
  std::map<std::string, std::int64_t> loader_ids_;  // of the latest of each name
  std::map<std::int64_t, std::weak_ptr<StepEngine>> busy_;
};

}  // namespace limber
