#include "health.hpp"

#include <fmt/format.h>

#include "limber/checkpoint/internal/manifest.hpp"
#include "read_retry.hpp"

namespace limber::checkpoint {
namespace {

CheckpointHealth health_after(const Error& error) {
  if (dynamic_cast<const NewerFormat*>(&error) != nullptr) return CheckpointHealth::kNewerFormat;
  return is_storage_failure(error) ? CheckpointHealth::kUnreadable : CheckpointHealth::kDamaged;
}

}  // namespace

std::optional<FolderContents> examine(FileSystem& files, CheckpointReport& report,
                                      const std::function<bool(const std::string&)>& wanted) {
  try {
    FolderContents contents = retry_read([&] { return read_folder(files, report.path, wanted); });
    if (contents.snapshot.step != report.step) {
      throw Error(fmt::format("its manifest is that of step {}", contents.snapshot.step));
    }
    report.bytes = contents.bytes;
    report.states = contents.names;
    return contents;
  } catch (const Error& error) {
    report.health = health_after(error);
    report.problem = error.what();
    return std::nullopt;
  }
}

CheckpointHealth outline_health(FileSystem& files, const std::filesystem::path& folder) {
  try {
    retry_read([&] { check_folder_outline(files, folder); });
    return CheckpointHealth::kGood;
  } catch (const Error& error) {
    return health_after(error);
  }
}

}  // namespace limber::checkpoint
