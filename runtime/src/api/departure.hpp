#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "engine/process.hpp"

namespace limber {

/// Ends a process so that its launcher restarts the job only if the job should go on.
class Departure {
 public:
  Departure() = default;
  /// At the start of a launch, to tell a later `limber stop` from one that came before it.
  explicit Departure(const std::filesystem::path& directory);

  /// The code to exit with in place of `code`.
  int leave(Process& process, int code) const;

 private:
  [[nodiscard]] std::optional<std::uint64_t> generation_told() const;

  std::filesystem::path directory_;
  int code_after_order_ = exit_code::kStopped;
  std::optional<std::uint64_t> earlier_order_;
};

}  // namespace limber
