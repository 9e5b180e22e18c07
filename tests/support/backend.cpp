#include "support/backend.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>

#include "limber/base/error.hpp"

namespace limber::test {

std::string name_of_backend(const testing::TestParamInfo<Backend>& info) {
  if (info.param == Backend::kCpu) return "Cpu";
  return info.param == Backend::kStandIn ? "StandIn" : "Device";
}

std::filesystem::path stand_in_folder() {
  return program("../stand_in");
}

int count_gpus() {
  const auto count = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    int found = 0;
    if (driver != nullptr && reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(0) == 0) {
      reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"))(&found);
    }
    return found;
  };
  return Process(count, {}).wait();
}

Environment gpu_environment(const Scratch& scratch, Environment environment) {
  environment.emplace("TMPDIR", scratch.path());
  environment.emplace("NCCL_SOCKET_IFNAME", "lo");
  return environment;
}

void enter_backend(Backend backend, int rank, int replicas, int gpus) {
  if (backend == Backend::kStandIn) {
    // Limber then finds them loaded under the names that it asks for.
    for (const char* library : {"libcuda.so.1", "libnccl.so.2"}) {
      if (dlopen((stand_in_folder() / library).c_str(), RTLD_NOW) == nullptr)
        throw Error(dlerror());
    }
  } else if (backend == Backend::kDevice && replicas > gpus) {
    // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    const char* const listed = std::getenv("CUDA_VISIBLE_DEVICES");
    const std::string visible = listed != nullptr ? listed : "0";
    setenv("CUDA_VISIBLE_DEVICES", visible.substr(0, visible.find(',')).c_str(), 1);
    setenv("NCCL_HOSTID", fmt::format("rank-{}", rank).c_str(), 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
}

StandIn& stand_in() {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return *reinterpret_cast<decltype(&limber_stand_in)>(dlsym(driver, "limber_stand_in"))();
}

}  // namespace limber::test
