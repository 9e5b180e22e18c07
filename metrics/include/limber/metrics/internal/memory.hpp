#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <string>

#include "limber/metrics/internal/cuda_driver.hpp"

namespace limber {

/// In bytes. What could not be measured is unset.
struct MemorySnapshot {
  int rank = 0;
  std::int64_t step = 0;
  bool out_of_memory = false;
  std::optional<std::uint64_t> resident;
  std::optional<std::uint64_t> peak_resident;
  std::optional<DeviceUsage> device;
  std::map<std::string, std::uint64_t> buffers;                 ///< Limber's own.
  std::map<std::string, std::optional<std::uint64_t>> sources;  ///< The trainer's.
};

/// This process's host and device memory.
MemorySnapshot measure_memory();

std::string encode_memory_snapshot(const MemorySnapshot& snapshot);

/// Whether an allocation failed, on the host or a device.
bool reports_out_of_memory(const std::exception& error);

}  // namespace limber
