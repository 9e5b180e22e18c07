#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>

#include "controls.hpp"

// The stand-in's device is as lazy as CUDA allows: work runs only when the host asks a second time
// about something that depends on it. So whatever is not ordered by a stream or an event sees stale
// memory. A call that breaks a documented rule ends the process.

namespace limber::test {

/// Returns whether it has ended. It is tried again at the next query if not.
using Work = std::function<bool()>;

/// Each call into the stand-in holds it.
std::unique_lock<std::recursive_mutex> lock_device();
void enqueue(CUstream stream, Work work);
/// Runs the stream's work, and what that waits for. False if it has yet to end.
bool drain(CUstream stream);
/// While NCCL has yet to put its kernel in a stream, nothing else may be put there.
void reserve(CUstream stream, bool reserved);
void expect_context();
void expect_on_device(const void* memory, std::size_t bytes);
void expect(bool holds, const char* rule);

}  // namespace limber::test
