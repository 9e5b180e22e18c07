#include "gate.hpp"

#include <unistd.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "read_retry.hpp"

namespace limber::checkpoint {
namespace {

/// The gate's owner may be awake, and put in or take out entries meanwhile.
constexpr int kMaxSweeps = 1000;

void move_out(const Path& entry, const Path& folder) {
  const int code = rename_afresh(entry, folder / unique_name(kTrashPrefix));
  if (code != 0 && code != ENOENT && code != ESTALE && code != EBUSY) {
    throw_system_error("move " + entry.string(), code);
  }
}

}  // namespace

Path gate_in(const Path& folder) {
  return folder / "gate";
}

void close_gate_in(const Path& folder) {
  const Path gate = gate_in(folder);
  for (int sweep = 1;; ++sweep) {
    refresh_name(gate);
    if (::rmdir(gate.c_str()) == 0 || errno == ENOENT || errno == ENOTDIR) return;
    const bool in_use = errno == ENOTEMPTY || errno == EEXIST || errno == ESTALE;
    if (!in_use || sweep == kMaxSweeps) throw_system_error("remove " + gate.string());
    for (const std::string& name : FileSystem::real().list(gate)) move_out(gate / name, folder);
  }
}

void close_gates_of(const Path& generation_folder) {
  if (!is_folder(generation_folder)) return;
  close_gate_in(generation_folder);
  for (const std::string& name :
       retry_read([&] { return FileSystem::real().list(generation_folder); })) {
    if (!name.starts_with(kWorkspacePrefix)) continue;
    const Path workspace = generation_folder / name;
    close_gate_in(workspace);
    // The first release had no gates, and kept its draft here.
    if (is_folder(workspace / "draft")) move_out(workspace / "draft", workspace);
  }
}

}  // namespace limber::checkpoint
