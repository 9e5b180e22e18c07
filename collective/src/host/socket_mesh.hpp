#pragma once

#include <vector>

#include "limber/base/internal/descriptor.hpp"
#include "limber/collective/internal/control_plane.hpp"

namespace limber {

inline constexpr const char* kMeshSetUpTag = "the set-up of the links between nodes";

/// Collective over the whole group; a rank that is in no mesh passes no members. Returns a blocking
/// TCP socket to each other member, at its place among them.
///
/// Ports and tokens travel over the control plane, so a stranger who calls is turned away.
std::vector<Descriptor> connect_mesh(ControlPlane& plane, const std::vector<int>& members);

void set_socket_option(int socket, int level, int name, int value);

/// Fails the group after a link to `rank` has broken, and throws that failure.
[[noreturn]] void lose_link(ControlPlane& plane, int rank, std::string_view why);

}  // namespace limber
