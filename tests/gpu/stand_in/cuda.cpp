// Stands in for libcuda.so.1. Device memory is the host's, and the kernel runs its own arithmetic.

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/pass.hpp"
#include "streams.hpp"

namespace {

using Clock = std::chrono::steady_clock;
using limber::test::enqueue;
using limber::test::expect;
using limber::test::expect_on_device;

struct Queue {
  std::deque<limber::test::Work> work;
  bool reserved = false;
  bool asked = false;

  bool run_until(const std::function<bool()>& condition) {
    while (!condition()) {
      const bool halted = limber_stand_in()->stalled || limber_stand_in()->query_error != 0;
      if (halted || !work.front()()) return false;
      work.pop_front();
    }
    return true;
  }
  bool drain() {
    return run_until([this] { return work.empty(); });
  }
};

struct Record {
  Queue* queue = nullptr;
  bool asked = false;
  bool passed = false;
  Clock::time_point time;

  bool reach() {
    return queue->run_until([this] { return passed; });
  }
};

using Blocks = std::map<const char*, std::size_t>;
Blocks device_blocks;
Blocks pinned_blocks;
// Work outlives its stream's handle, so queues are never freed.
std::map<CUstream, Queue> queues;
thread_local std::vector<CUcontext> context_stack;

bool holds(const Blocks& blocks, const void* memory, std::size_t bytes) {
  const char* const first = static_cast<const char*>(memory);
  auto block = blocks.upper_bound(first);
  if (block == blocks.begin()) return false;
  --block;
  return first + bytes <= block->first + block->second;
}

auto enter() {
  limber::test::expect_context();
  return limber::test::lock_device();
}

CUresult count_handle(int change) {
  limber_stand_in()->live_handles += change;
  return CUDA_SUCCESS;
}

// Fresh memory reads as NaN.
void* allocate(Blocks& blocks, std::size_t bytes) {
  void* const memory = std::memset(::operator new(bytes, std::align_val_t{256}), 0xff, bytes);
  blocks[static_cast<const char*>(memory)] = bytes;
  count_handle(1);
  return memory;
}

// Like the real calls, it first waits for the whole device, however long that takes.
CUresult release(Blocks& blocks, void* memory) {
  auto lock = enter();
  const auto idle = [](auto& entry) { return entry.second.drain(); };
  while (limber_stand_in()->query_error == 0 && !std::ranges::all_of(queues, idle)) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  expect(blocks.erase(static_cast<const char*>(memory)) == 1, "only what was allocated is freed");
  ::operator delete(memory, std::align_val_t{256});
  return count_handle(-1);
}

CUresult later(CUstream stream, std::function<void()> action) {
  enqueue(stream, [action = std::move(action)] { return action(), true; });
  return CUDA_SUCCESS;
}

CUresult copy(void* to, const void* from, std::size_t bytes, bool to_host, CUstream stream) {
  const auto lock = enter();
  expect_on_device(to_host ? from : to, bytes);
  expect(holds(pinned_blocks, to_host ? to : from, bytes), "an asynchronous copy is pinned");
  return later(stream, [=] { std::memcpy(to, from, bytes); });
}

CUresult answer(bool done) {
  ++limber_stand_in()->queries;
  if (const int error = limber_stand_in()->query_error) return static_cast<CUresult>(error);
  return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

void run_kernel(const limber::cuda::Pass& pass) {
  using namespace limber::cuda;
  expect_on_device(pass.gradient, pass.groups * kGroup * (pass.bfloat16 ? 2 : 4));
  expect_on_device(pass.accumulator, pass.groups * sizeof(Packet<float>));
  expect_on_device(pass.accumulated_squares, pass.blocks * sizeof(double));
  if (pass.kind != Pass::Kind::kAccumulate) {
    expect_on_device(pass.row.share, sizeof(Share));
    expect_on_device(pass.row.weighted_squares, pass.blocks * sizeof(double));
    expect_on_device(pass.row.mean_squares, pass.blocks * sizeof(double));
  }
  if (pass.norm_factors != nullptr) {
    expect_on_device(pass.norm_factors, pass.groups * sizeof(Packet<float>));
    expect(std::bit_cast<std::uintptr_t>(pass.norm_factors) % alignof(Packet<float>) == 0,
           "a vector load is aligned");
  }
  for (unsigned block = 0; block < pass.blocks; ++block) {
    Squares sum;
    for (unsigned thread = 0; thread < kThreads; ++thread) {
      const Squares own = run_thread(pass, block, thread);
      sum = {sum.gradient + own.gradient, sum.result + own.result};
    }
    finish_block(pass, block, sum);
  }
}

}  // namespace

struct CUctx_st {
  int device = 0;
};

struct CUevent_st {
  bool timed = false;
  std::shared_ptr<Record> latest;
};

namespace limber::test {

std::unique_lock<std::recursive_mutex> lock_device() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

void enqueue(CUstream stream, Work work) {
  Queue& queue = queues[stream];
  expect(!queue.reserved, "nothing is put in a stream while NCCL is in progress there");
  queue.work.push_back(std::move(work));
}

bool drain(CUstream stream) {
  const auto lock = lock_device();
  return queues[stream].drain();
}

void reserve(CUstream stream, bool reserved) {
  queues[stream].reserved = reserved;
}

void expect_context() {
  expect(!context_stack.empty(), "a call needs a current context");
}

void expect_on_device(const void* memory, std::size_t bytes) {
  expect(holds(device_blocks, memory, bytes), "a device range lies within one allocation");
}

void expect(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "the stand-in's rule is broken: %s\n", rule);
  std::abort();
}

}  // namespace limber::test

limber::test::StandIn* limber_stand_in() {
  static limber::test::StandIn controls;
  return &controls;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) {
  return limber_stand_in()->devices > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY     ? "out of memory"
          : error == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
          : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                                : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) {
  *version = limber_stand_in()->driver_version;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = limber_stand_in()->devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return index < limber_stand_in()->devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  static std::array<CUctx_st, 8> contexts;
  *context = &contexts.at(device);
  (*context)->device = device;
  return count_handle(1);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) {
  return count_handle(-1);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  limber_stand_in()->selected_device = context->device;
  return cuCtxPushCurrent(context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  const auto lock = enter();
  *context = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto lock = enter();
  expect(*static_cast<const std::uint32_t*>(image) == 0xba55ed50, "the image is a fat binary");
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return count_handle(1);
}

CUresult cuModuleUnload(CUmodule /*module*/) {
  const auto lock = enter();
  return count_handle(-1);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  // The fat binary's header has its length, and its symbol tables are not compressed.
  const std::string_view image(reinterpret_cast<const char*>(module),
                               reinterpret_cast<const std::uint64_t*>(module)[1]);
  *function = reinterpret_cast<CUfunction>(module);
  return image.find(std::string(".text.") + name + '\0') != std::string_view::npos
             ? CUDA_SUCCESS
             : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction /*function*/, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned /*shared*/,
                        CUstream stream, void** arguments, void** /*extra*/) {
  const auto lock = enter();
  const auto pass = *static_cast<const limber::cuda::Pass*>(arguments[0]);
  expect(grid_x == pass.blocks && block_x == limber::cuda::kThreads &&
             grid_y * grid_z * block_y * block_z == 1,
         "the launch has the shape that the kernel assumes");
  ++limber_stand_in()->kernels;
  later(stream, [pass] { run_kernel(pass); });
  if (limber_stand_in()->eager_kernels) queues[stream].drain();
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  const auto lock = enter();
  return later(stream, [=] { function(argument); });
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  const auto lock = enter();
  if (bytes > limber_stand_in()->largest_allocation) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = std::bit_cast<CUdeviceptr>(allocate(device_blocks, bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  return release(device_blocks, std::bit_cast<void*>(address));
}

CUresult cuMemAllocHost(void** memory, std::size_t bytes) {
  const auto lock = enter();
  *memory = allocate(pinned_blocks, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* memory) {
  return release(pinned_blocks, memory);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  const auto lock = enter();
  expect_on_device(std::bit_cast<void*>(address), bytes);
  return later(stream, [=] { std::memset(std::bit_cast<void*>(address), value, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return copy(to, std::bit_cast<void*>(from), bytes, /*to_host=*/true, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  return copy(std::bit_cast<void*>(to), from, bytes, /*to_host=*/false, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  const auto lock = enter();
  for (const CUdeviceptr each : {to, from}) expect_on_device(std::bit_cast<void*>(each), bytes);
  return later(stream,
               [=] { std::memcpy(std::bit_cast<void*>(to), std::bit_cast<void*>(from), bytes); });
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  const auto lock = enter();
  expect(flags == CU_STREAM_NON_BLOCKING, "a stream does not synchronise with the default one");
  *stream = std::bit_cast<CUstream>(queues.size() + 16);
  queues[*stream];
  return count_handle(1);
}

CUresult cuStreamDestroy(CUstream /*stream*/) {
  const auto lock = enter();
  return count_handle(-1);
}

CUresult cuStreamQuery(CUstream stream) {
  const auto lock = enter();
  Queue& queue = queues[stream];
  if (queue.work.empty()) return answer(true);
  if (!std::exchange(queue.asked, true) || !queue.drain()) return answer(false);
  queue.asked = false;
  ++limber_stand_in()->stream_waits;
  return answer(true);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const auto lock = enter();
  if (event->latest) enqueue(stream, [record = event->latest] { return record->reach(); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  const auto lock = enter();
  *event = new CUevent_st{.timed = (flags & CU_EVENT_DISABLE_TIMING) == 0};
  return count_handle(1);
}

CUresult cuEventDestroy(CUevent event) {
  const auto lock = enter();
  delete event;
  return count_handle(-1);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto lock = enter();
  event->latest = std::make_shared<Record>(Record{.queue = &queues[stream]});
  return later(stream, [record = event->latest] {
    record->passed = true;
    record->time = Clock::now();
  });
}

CUresult cuEventQuery(CUevent event) {
  const auto lock = enter();
  Record* const record = event->latest.get();
  return answer(record == nullptr || record->passed ||
                (std::exchange(record->asked, true) && record->reach()));
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const auto lock = enter();
  if (!start->timed || !end->timed || !start->latest || !end->latest) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (!start->latest->passed || !end->latest->passed) return CUDA_ERROR_NOT_READY;
  *milliseconds =
      std::chrono::duration<float, std::milli>(end->latest->time - start->latest->time).count();
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
