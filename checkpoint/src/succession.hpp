#pragma once

#include <functional>

#include "layout.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"

// What a new generation does about those before it.
namespace limber::checkpoint {

/// Returns once `generation` may be succeeded, and throws, as Lease::acquire() describes.
void await_end_of(const Path& job_directory, std::uint64_t generation, Seconds timeout,
                  const Logger& logger, const std::function<bool()>& cancelled);

/// The fence: from here on, no earlier generation can publish or prune.
void retire_earlier_generations(const Path& job_directory, std::uint64_t generation);

}  // namespace limber::checkpoint
