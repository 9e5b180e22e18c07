#pragma once

#include <functional>
#include <optional>

#include "layout.hpp"
#include "limber/base/internal/file_lock.hpp"

// Elections through the file system: of all who claim a folder, exactly one gets it. A rename
// decides, so they need no lock. The lock only tells those in its scope at once of the winner's
// death.
namespace limber::checkpoint {

using Furnisher = std::function<void(const Path& draft, const FileLock& lock)>;

/// Nothing if `folder` is taken. It appears already locked, and with what `furnish` put in it.
std::optional<FileLock> try_claim(const Path& folder, const Furnisher& furnish = {});

/// Marks an existing folder as this process's, for claim_state().
std::optional<FileLock> lock_folder(const Path& folder);

/// kHeld while the process that claimed `folder` exists, even frozen.
FileLock::State claim_state(const Path& folder);

}  // namespace limber::checkpoint
