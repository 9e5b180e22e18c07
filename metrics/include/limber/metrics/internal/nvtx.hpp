#pragma once

#include <cstdint>

namespace limber {

/// Ranges for an attached NVIDIA profiler. Without one, or in a build without the CUDA toolkit,
/// every call does nothing.
class Nvtx {
 public:
  [[nodiscard]] static bool built();

  Nvtx();
  [[nodiscard]] bool attached() const { return attached_; }

  /// Scopes nest on their thread.
  void push_scope(const char* name) const;
  void pop_scope() const;
  /// A step and its parts nest in a domain of their own, since a scope may straddle them.
  void push_step_part(const char* name) const;
  void pop_step_part() const;

  /// The range `limber_window`, which `nsys --capture-range=nvtx` can wait for.
  void open_window();
  void close_window() const;

 private:
  bool attached_ = false;
  [[maybe_unused]] void* domain_ = nullptr;
  [[maybe_unused]] std::uint64_t window_ = 0;
};

}  // namespace limber
