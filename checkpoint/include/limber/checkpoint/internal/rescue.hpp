#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"

namespace limber {

/// For every rank that survives a lost peer, once in a generation. One of them, elected through
/// the directory, calls `save`, which returns the step that it has made durable. The others wait
/// for that, and take over if it dies, fails or outlasts `patience`. Returns the saved step.
std::int64_t save_as_survivor(const std::filesystem::path& job_directory, std::uint64_t generation,
                              const std::function<std::int64_t()>& save, Seconds patience,
                              const Logger& logger);

/// For a survivor that cannot save, whose exit might make its launcher end the one that can. Waits
/// `notice` for another to begin, and then `patience` for the saved step.
std::optional<std::int64_t> await_survivor(const std::filesystem::path& job_directory,
                                           std::uint64_t generation, Seconds notice,
                                           Seconds patience);

}  // namespace limber
