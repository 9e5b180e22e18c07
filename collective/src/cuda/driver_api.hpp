#pragma once

#include <cuda.h>

#include <string_view>

// cuda.h renames some of these to their current versions, such as cuMemAlloc_v2.
#define LIMBER_DRIVER_CALLS(X)   \
  X(cuInit)                      \
  X(cuGetErrorString)            \
  X(cuDriverGetVersion)          \
  X(cuDeviceGetCount)            \
  X(cuDeviceGet)                 \
  X(cuDevicePrimaryCtxRetain)    \
  X(cuDevicePrimaryCtxRelease)   \
  X(cuCtxSetCurrent)             \
  X(cuCtxPushCurrent)            \
  X(cuCtxPopCurrent)             \
  X(cuModuleLoadData)            \
  X(cuModuleUnload)              \
  X(cuModuleGetFunction)         \
  X(cuLaunchKernel)              \
  X(cuMemAlloc)                  \
  X(cuMemFree)                   \
  X(cuMemAllocHost)              \
  X(cuMemFreeHost)               \
  X(cuMemsetD8Async)             \
  X(cuMemcpyDtoHAsync)           \
  X(cuMemcpyHtoDAsync)           \
  X(cuCtxGetStreamPriorityRange) \
  X(cuStreamCreateWithPriority)  \
  X(cuStreamDestroy)             \
  X(cuStreamQuery)               \
  X(cuStreamWaitEvent)           \
  X(cuEventCreate)               \
  X(cuEventDestroy)              \
  X(cuEventRecord)               \
  X(cuEventQuery)                \
  X(cuEventElapsedTime)

namespace limber::cuda {

/// The driver's calls. None of them makes the host wait for a stream: a wait must have a deadline.
struct DriverApi {
#define LIMBER_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  LIMBER_DRIVER_CALLS(LIMBER_MEMBER)
#undef LIMBER_MEMBER

  /// Loads and initialises the driver, so that only programs that use a GPU need it or pay for it.
  /// Throws a UsageError that says why there is none.
  DriverApi();

  /// At least 1.
  [[nodiscard]] int device_count() const;
  /// Throws an Error such as "CUDA cannot allocate 4 bytes: out of memory (error 2)".
  void check(CUresult result, std::string_view action) const;
};

}  // namespace limber::cuda
