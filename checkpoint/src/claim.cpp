#include "claim.hpp"

namespace limber::checkpoint {
namespace {

constexpr const char* kLockFile = "holder.lock";

}  // namespace

std::optional<FileLock> try_claim(const Path& folder, const Furnisher& furnish) {
  FileSystem& files = FileSystem::real();
  const Path draft = folder.parent_path() / unique_name("claim");
  files.create_directory(draft);
  try {
    auto lock = lock_folder(draft);
    if (lock && furnish) furnish(draft, *lock);
    if (lock && files.rename(draft, folder)) return lock;
  } catch (...) {
    files.discard(draft);
    throw;
  }
  files.discard(draft);
  return std::nullopt;
}

std::optional<FileLock> lock_folder(const Path& folder) {
  return FileLock::try_lock(folder / kLockFile, FileLock::Mode::kExclusive);
}

FileLock::State claim_state(const Path& folder) {
  return FileLock::probe(folder / kLockFile, FileLock::Mode::kShared);
}

}  // namespace limber::checkpoint
