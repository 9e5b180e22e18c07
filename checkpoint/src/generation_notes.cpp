#include "limber/checkpoint/internal/generation_notes.hpp"

#include <algorithm>

#include "layout.hpp"
#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"
#include "read_retry.hpp"

namespace limber {

GenerationNotes GenerationNotes::latest(const std::filesystem::path& job_directory) {
  const auto generations = checkpoint::list_generations(FileSystem::real(), job_directory);
  return {job_directory, generations.empty() ? 0 : std::ranges::max(generations)};
}

bool GenerationNotes::succeeded() const {
  return std::ranges::any_of(checkpoint::list_generations(FileSystem::real(), directory_),
                             [this](std::uint64_t other) { return other > generation_; });
}

bool GenerationNotes::post(const std::string& name, std::string_view text) const {
  try {
    replace_file(checkpoint::generation_folder(directory_, generation_) / name, text,
                 {.durable = false, .owner_only = true});
  } catch (const Error&) {
    if (!succeeded()) throw;
  }
  return !succeeded();
}

std::optional<std::string> GenerationNotes::read(const std::string& name) const {
  return checkpoint::retry_read([&] {
    return read_small_file(checkpoint::generation_folder(directory_, generation_) / name);
  });
}

}  // namespace limber
