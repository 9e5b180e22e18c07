#pragma once

#include <cstdint>

namespace limber {

/// The bytes that this process can still take without swapping or being killed: the least that the
/// machine, its control groups and its limit on address space leave. File caches count as free.
std::uint64_t free_memory();

}  // namespace limber
