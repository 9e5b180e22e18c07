#include "limber/metrics/internal/cuda_driver.hpp"

#include <dlfcn.h>

#include <cstddef>

namespace limber {
namespace {

// Returns whether the driver has the function and it succeeded.
template <class... Args>
bool call_driver(const char* name, Args... args) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return false;
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(driver, name));
  const bool succeeded = function != nullptr && function(args...) == 0;
  dlclose(driver);
  return succeeded;
}

}  // namespace

std::optional<DeviceUsage> measure_device_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  if (!call_driver("cuMemGetInfo_v2", &free, &total)) return std::nullopt;
  return DeviceUsage{total - free, total};
}

void start_cuda_profiler() {
  call_driver("cuProfilerStart");
}

void stop_cuda_profiler() {
  call_driver("cuProfilerStop");
}

}  // namespace limber
