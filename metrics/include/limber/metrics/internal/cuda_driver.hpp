#pragma once

#include <cstdint>
#include <optional>

// These use the CUDA driver only if the program has loaded it already, and the calling thread's
// context. They never initialise CUDA, and nothing is linked.

namespace limber {

/// For the whole device, other processes included.
struct DeviceUsage {
  std::uint64_t used_bytes = 0;
  std::uint64_t total_bytes = 0;
};

std::optional<DeviceUsage> measure_device_memory();

/// What `nsys --capture-range=cudaProfilerApi` waits for.
void start_cuda_profiler();
void stop_cuda_profiler();

}  // namespace limber
