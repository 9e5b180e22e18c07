#include <dlfcn.h>
#include <fmt/format.h>

#include "driver_api.hpp"
#include "limber/base/error.hpp"
#include "nccl_api.hpp"

// In two steps, so that a name which the header renames is quoted as renamed.
#define LIMBER_QUOTE(name) #name
#define LIMBER_FIND(name) library.find(LIMBER_QUOTE(name), name);

namespace limber::cuda {
namespace {

// Never unloaded: both libraries leave threads and exit handlers behind.
class Library {
 public:
  Library(const char* file, std::string need)
      : handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)), file_(file), need_(std::move(need)) {
    if (handle_ == nullptr) {
      throw UsageError(fmt::format("{}, which cannot be loaded: {}", need_, dlerror()));
    }
  }

  template <class Function>
  void find(const char* name, Function& function) const {
    function = reinterpret_cast<Function>(dlsym(handle_, name));
    if (function == nullptr) {
      throw UsageError(fmt::format("{}, but {} is too old: it lacks {}", need_, file_, name));
    }
  }

 private:
  void* handle_;
  const char* file_;
  std::string need_;
};

std::string describe(const DriverApi& api, CUresult result) {
  const char* text = nullptr;
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    text = "libcuda.so.1 is the toolkit's stub, not a driver";
  } else if (api.cuGetErrorString(result, &text) != CUDA_SUCCESS || text == nullptr) {
    text = "unknown error";
  }
  return fmt::format("{} (error {})", text, static_cast<int>(result));
}

}  // namespace

DriverApi::DriverApi() {
  constexpr int kMajor = CUDA_VERSION / 1000;
  const std::string need =
      fmt::format("a GPU was asked for, and needs an NVIDIA driver for CUDA {} or later", kMajor);
  const Library library("libcuda.so.1", need);
  LIMBER_DRIVER_CALLS(LIMBER_FIND)

  if (const CUresult result = cuInit(0); result != CUDA_SUCCESS) {
    throw UsageError(
        fmt::format("a GPU was asked for, but CUDA cannot start: {}", describe(*this, result)));
  }
  int version = 0;
  check(cuDriverGetVersion(&version), "tell its version");
  if (version / 1000 < kMajor) {
    throw UsageError(fmt::format("{}, but this one is for CUDA {}.{}", need, version / 1000,
                                 version % 1000 / 10));
  }
}

int DriverApi::device_count() const {
  int count = 0;
  check(cuDeviceGetCount(&count), "count the GPUs");
  if (count < 1) throw UsageError("a GPU was asked for, but CUDA sees none");
  return count;
}

void DriverApi::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  throw Error(fmt::format("CUDA cannot {}: {}", action, describe(*this, result)));
}

NcclApi::NcclApi() {
  const Library library("libnccl.so.2", "several replicas on GPUs need NCCL");
  LIMBER_NCCL_CALLS(LIMBER_FIND)
}

}  // namespace limber::cuda
