#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace limber {

/// Small files through which the ranks of one generation talk when they have no connection. Only
/// the owner may read them, and they vanish when the generation is succeeded.
class GenerationNotes {
 public:
  GenerationNotes(std::filesystem::path job_directory, std::uint64_t generation)
      : directory_(std::move(job_directory)), generation_(generation) {}

  /// Those of generation 0 if there is none.
  static GenerationNotes latest(const std::filesystem::path& job_directory);

  [[nodiscard]] std::uint64_t generation() const { return generation_; }
  [[nodiscard]] bool succeeded() const;

  /// False if the generation has been succeeded.
  bool post(const std::string& name,
            std::string_view text) const;  // NOLINT(modernize-use-nodiscard)
  [[nodiscard]] std::optional<std::string> read(const std::string& name) const;

 private:
  std::filesystem::path directory_;
  std::uint64_t generation_;
};

}  // namespace limber
