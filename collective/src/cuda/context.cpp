#include "context.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <thread>
#include <utility>

#include "limber/base/error.hpp"

extern "C" [[gnu::visibility("hidden")]] const char limber_kernel_image[];

namespace limber::cuda {
namespace {

CUdeviceptr address_of(const void* device) {
  return std::bit_cast<CUdeviceptr>(device);
}

}  // namespace

void Backoff::pause() {
  constexpr Seconds kShortestSleep{100e-6};
  constexpr Seconds kLongestSleep{5e-3};
  const Seconds sleep(seconds_since(began_) / 200);
  if (sleep < kShortestSleep) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(sleep, kLongestSleep));
  }
}

// It does not throw, since destructors use it. If the push fails, so does the call that follows.
Context::Scope::Scope(const Context& context)
    : api_(context.api_), pushed_(api_.cuCtxPushCurrent(context.context_.get()) == CUDA_SUCCESS) {}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) api_.cuCtxPopCurrent(&popped);
}

Context::Context(const DriverApi& api, int index, Seconds patience)
    : api_(api), index_(index), patience_(patience) {
  const std::string open = fmt::format("open GPU {}", index);
  api_.check(api_.cuDeviceGet(&device_, index), open);
  CUcontext context = nullptr;
  api_.check(api_.cuDevicePrimaryCtxRetain(&context, device_), open);
  context_ = {context, [this](CUcontext) { api_.cuDevicePrimaryCtxRelease(device_); }};

  const Scope scope(*this);
  const std::string load = fmt::format(
      "load Limber's kernel on GPU {} (see LIMBER_CUDA_ARCHITECTURES in the build)", index);
  CUmodule module = nullptr;
  api_.check(api_.cuModuleLoadData(&module, limber_kernel_image), load);
  module_ = {module, [this](CUmodule loaded) {
               const Scope unloading(*this);
               api_.cuModuleUnload(loaded);
             }};
  api_.check(api_.cuModuleGetFunction(&kernel_, module, kKernelName), load);
}

template <class T, class Release>
Owned<T> Context::own(T* handle, Release release) const {
  return {handle, [self = shared_from_this(), release](T* owned) {
            const Scope scope(*self);
            release(owned);
          }};
}

void Context::make_current() const {
  api_.check(api_.cuCtxSetCurrent(context_.get()), "select the GPU");
}

Memory Context::allocate(std::size_t bytes) const {
  const Scope scope(*this);
  CUdeviceptr address = 0;
  api_.check(api_.cuMemAlloc(&address, bytes),
             fmt::format("allocate {} bytes on GPU {}", bytes, index_));
  return own(std::bit_cast<void*>(address),
             [this](void* memory) { api_.cuMemFree(address_of(memory)); });
}

Memory Context::allocate_pinned(std::size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  api_.check(api_.cuMemAllocHost(&memory, bytes), fmt::format("pin {} bytes", bytes));
  return own(memory, api_.cuMemFreeHost);
}

Stream Context::make_stream() const {
  const Scope scope(*this);
  int lowest = 0;
  int highest = 0;
  CUstream stream = nullptr;
  api_.check(api_.cuCtxGetStreamPriorityRange(&lowest, &highest), "create a stream");
  api_.check(api_.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, highest),
             "create a stream");
  return own(stream, api_.cuStreamDestroy);
}

Event Context::make_event(bool timed) const {
  const Scope scope(*this);
  CUevent event = nullptr;
  api_.check(api_.cuEventCreate(&event, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
             "create an event");
  return own(event, api_.cuEventDestroy);
}

void Context::zero(void* device, std::size_t bytes, CUstream stream) const {
  const Scope scope(*this);
  api_.check(api_.cuMemsetD8Async(address_of(device), 0, bytes, stream), "zero a gradient");
}

void Context::copy_to_host(void* pinned, const void* device, std::size_t bytes,
                           CUstream stream) const {
  const Scope scope(*this);
  api_.check(api_.cuMemcpyDtoHAsync(pinned, address_of(device), bytes, stream),
             "copy from the GPU");
}

void Context::copy_to_device(void* device, const void* pinned, std::size_t bytes,
                             CUstream stream) const {
  const Scope scope(*this);
  api_.check(api_.cuMemcpyHtoDAsync(address_of(device), pinned, bytes, stream), "copy to the GPU");
}

void Context::launch(Pass pass, CUstream stream) const {
  const Scope scope(*this);
  std::array<void*, 1> arguments{&pass};
  api_.check(api_.cuLaunchKernel(kernel_, pass.blocks, 1, 1, kThreads, 1, 1, 0, stream,
                                 arguments.data(), nullptr),
             "launch Limber's kernel");
}

void Context::record(CUevent event, CUstream stream) const {
  const Scope scope(*this);
  api_.check(api_.cuEventRecord(event, stream), "record an event on a stream of this rank's GPU");
}

void Context::order(CUstream earlier, CUstream later, CUevent event) const {
  record(event, earlier);
  const Scope scope(*this);
  api_.check(api_.cuStreamWaitEvent(later, event, 0), "order two streams");
}

bool Context::done(CUstream stream) const {
  const Scope scope(*this);
  return is_ready(api_.cuStreamQuery(stream));
}

bool Context::done(CUevent event) const {
  const Scope scope(*this);
  return is_ready(api_.cuEventQuery(event));
}

bool Context::is_ready(CUresult query) const {
  if (query == CUDA_ERROR_NOT_READY) return false;
  api_.check(query, "finish the work queued on this rank's GPU");
  return true;
}

double Context::seconds_between(CUevent earlier, CUevent later) const {
  const Scope scope(*this);
  float milliseconds = 0;
  api_.check(api_.cuEventElapsedTime(&milliseconds, earlier, later), "time a step");
  return milliseconds / 1e3;
}

void Context::wait_until(const std::function<bool()>& condition, std::string_view what) const {
  Backoff backoff;
  Seconds waited{0};
  for (Clock::time_point last = Clock::now(); !condition(); backoff.pause()) {
    // Time spent suspended does not count against the GPU.
    const Clock::time_point now = Clock::now();
    waited += std::min<Seconds>(now - std::exchange(last, now), Seconds(1));
    if (waited > patience_) {
      throw Error(fmt::format("GPU {} did not finish {} within {} s (timeout.collective)", index_,
                              what, patience_.count()));
    }
  }
}

}  // namespace limber::cuda
