#pragma once

#include <array>
#include <cstddef>
#include <string_view>

namespace limber {

/// What the training thread is doing. The first four make up an optimizer step.
enum class Activity { kData, kCompute, kSync, kUpdate, kCheckpoint, kEvaluation, kStartUp, kOther };

/// As the history files spell them.
inline constexpr std::array<std::string_view, 8> kActivityKeys{
    "data", "compute", "sync", "update", "checkpoint", "evaluation", "start_up", "other"};

/// A value for each activity.
template <class T>
struct PerActivity : std::array<T, kActivityKeys.size()> {
  T& of(Activity activity) { return (*this)[static_cast<std::size_t>(activity)]; }
  [[nodiscard]] T of(Activity activity) const {
    return (*this)[static_cast<std::size_t>(activity)];
  }
  [[nodiscard]] T in_steps() const {
    return of(Activity::kData) + of(Activity::kCompute) + of(Activity::kSync) +
           of(Activity::kUpdate);
  }
};

}  // namespace limber
