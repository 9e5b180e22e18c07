#pragma once

#include "layout.hpp"

// The fence. Whatever a generation publishes or prunes, it renames out of or into a gate: a folder
// in its own, or in a save's workspace. A successor removes the gates, and from then on the file
// system refuses those renames. Moving them would not do, since an NFS client holds a folder by its
// handle, wherever it goes.
namespace limber::checkpoint {

Path gate_in(const Path& folder);

/// Moves what is in the gate out into `folder`, each entry whole, and removes the gate. It touches
/// no file in a checkpoint, so it is quick. Does nothing if there is no gate.
void close_gate_in(const Path& folder);

/// The generation's own, and those of its saves.
void close_gates_of(const Path& generation_folder);

}  // namespace limber::checkpoint
