// Stands in for libtorch_cuda.so, over the stand-in for the driver, in a LibTorch that has no CUDA.
// Operations run LibTorch's kernels for the CPU once their stream has caught up, and refuse tensors
// of mixed devices. Plain copies within the device are left to their stream, as late as CUDA
// allows.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>
#include <map>
#include <thread>

#include "streams.hpp"

namespace limber::test {
namespace {

thread_local c10::StreamId current_stream = 0;

at::Device gpu() {
  return {at::kCUDA,
          static_cast<c10::DeviceIndex>(std::max(limber_stand_in()->selected_device.load(), 0))};
}

// Holds the device, with a context for the driver's calls.
struct InDriver {
  InDriver() { cuCtxPushCurrent(nullptr); }
  InDriver(const InDriver&) = delete;
  InDriver& operator=(const InDriver&) = delete;
  ~InDriver() {
    CUcontext popped = nullptr;
    cuCtxPopCurrent(&popped);
  }

  std::unique_lock<std::recursive_mutex> lock = lock_device();
};

CUstream handle_of(c10::StreamId stream) {
  return std::bit_cast<CUstream>(stream);
}

void catch_up(c10::StreamId stream = current_stream) {
  while (!drain(handle_of(stream))) std::this_thread::yield();
}

// It never gives memory back, since cuMemFree waits for every stream.
class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, gpu()};
    const InDriver in_driver;
    auto* block = new Block(bytes, nullptr);
    if (const auto unused = spare().find(bytes); unused != spare().end()) {
      block->second = spare().extract(unused).mapped();
    } else {
      CUdeviceptr address = 0;
      TORCH_CHECK(cuMemAlloc(&address, bytes) == CUDA_SUCCESS, "CUDA out of memory");
      block->second = std::bit_cast<void*>(address);
    }
    return {block->second, block, keep, gpu()};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  using Block = std::pair<std::size_t, void*>;

  static std::multimap<std::size_t, void*>& spare() {
    static auto* const blocks = new std::multimap<std::size_t, void*>;
    return *blocks;
  }

  static void keep(void* block) {
    const auto lock = lock_device();
    spare().insert(*std::unique_ptr<Block>(static_cast<Block*>(block)));
  }
};

Allocator allocator;

struct Streams final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, gpu(), id);
  }

  [[nodiscard]] at::DeviceType type() const override { return at::kCUDA; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(limber_stand_in()->devices);
  }
  [[nodiscard]] at::Device getDevice() const override { return gpu(); }
  [[nodiscard]] at::Device exchangeDevice(at::Device /*device*/) const override { return gpu(); }
  void setDevice(at::Device /*device*/) const override {}
  void uncheckedSetDevice(at::Device /*device*/) const noexcept override {}

  [[nodiscard]] c10::Stream getStream(at::Device /*device*/) const override {
    return stream(current_stream);
  }
  [[nodiscard]] c10::Stream getDefaultStream(at::Device /*device*/) const override {
    return stream(0);
  }
  [[nodiscard]] c10::Stream getNewStream(at::Device /*device*/, int priority) const override {
    const InDriver in_driver;
    CUstream made = nullptr;
    cuStreamCreateWithPriority(&made, CU_STREAM_NON_BLOCKING, priority);
    return stream(std::bit_cast<c10::StreamId>(made));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  void synchronizeStream(const c10::Stream& which) const override { catch_up(which.id()); }

  void record(void** event, const c10::Stream& which, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const InDriver in_driver;
    if (*event == nullptr) cuEventCreate(reinterpret_cast<CUevent*>(event), CU_EVENT_DEFAULT);
    cuEventRecord(static_cast<CUevent>(*event), handle_of(which.id()));
  }
  void block(void* event, const c10::Stream& which) const override {
    const InDriver in_driver;
    cuStreamWaitEvent(handle_of(which.id()), static_cast<CUevent>(event), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    const InDriver in_driver;
    cuEventDestroy(static_cast<CUevent>(event));
  }
};

// Only keeps its seed, which its aliases share: the kernels draw from the CPU's generator.
class Generator final : public at::CPUGeneratorImpl {
 public:
  explicit Generator(bool is_alias = false) : is_alias_(is_alias) {}

  void set_current_seed(std::uint64_t seed) override {
    shared_seed() = seed;
    if (!is_alias_) ++limber_stand_in()->rnn_state_resets;
  }
  [[nodiscard]] std::uint64_t current_seed() const override { return shared_seed(); }
  [[nodiscard]] c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(/*is_alias=*/true);
  }

 private:
  static std::uint64_t& shared_seed() {
    static std::uint64_t seed = 0;
    return seed;
  }

  bool is_alias_;
};

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  if (to.is_cuda() && from.is_cuda() && to.scalar_type() == from.scalar_type() &&
      to.sizes() == from.sizes() && to.is_contiguous() && from.is_contiguous()) {
    const auto lock = lock_device();
    // By their memory alone, since autograd counts a gradient's handles.
    enqueue(handle_of(current_stream),
            [target = to.data_ptr(), source = from.data_ptr(), bytes = to.nbytes(),
             kept = std::array{to.storage(), from.storage()}] {
              std::memmove(target, source, bytes);
              return true;
            });
  } else if (to.numel() > 0) {
    catch_up();
    on_host(to).copy_(on_host(from));
  }
  return to;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the dispatcher fixes the signature.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) return tensor;
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_contiguous(sizes);
  if (format) impl.empty_tensor_restride(*format);
  const std::size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) {
    tensor.storage().set_data_ptr_noswap(allocator.allocate(bytes));
    tensor.storage().set_nbytes(bytes);
  }
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// How the fallback returns what an operation has changed.
at::Tensor copy_back(const at::Tensor& from, const at::Tensor& to) {
  return test::resize(to, from.sizes(), std::nullopt).copy_(from);
}

at::Tensor copy_back_in_place(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  return to.copy_(from);
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

// Its schema does not say that it changes the running statistics, so the fallback would lose them.
std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& mean,
    const std::optional<at::Tensor>& variance, bool training, double momentum, double epsilon) {
  catch_up();
  const auto host = [](const auto& tensor) { return on_host(tensor.value_or(at::Tensor())); };
  const auto [output, saved_mean, saved_scale] =
      at::native_batch_norm(on_host(input), host(weight), host(bias), host(mean), host(variance),
                            training, momentum, epsilon);
  return {output.to(gpu()), saved_mean.to(gpu()), saved_scale.to(gpu())};
}

void run_on_host(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const auto check = [&](const at::Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || tensor.is_cuda() || tensor.dim() == 0,
                operation.schema().name(), " expected all tensors to be on the same device");
  };
  for (const c10::IValue& argument :
       torch::jit::last(*stack, operation.schema().arguments().size())) {
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), check);
  }
  const c10::impl::ExcludeDispatchKeyGuard as_given(c10::autocast_dispatch_keyset);
  at::native::cpu_fallback(operation, stack, /*error_on_views=*/true);
}

}  // namespace

struct TorchHooks final : at::CUDAHooksInterface {
  explicit TorchHooks(at::CUDAHooksArgs /*arguments*/) {}

  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasCUDA() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return device == gpu().index();
  }
  [[nodiscard]] int getNumGPUs() const override { return limber_stand_in()->devices; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return Streams().deviceCount(); }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return gpu().index(); }
  [[nodiscard]] at::Device getDeviceFromPtr(void* /*data*/) const override { return gpu(); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }
  void deviceSynchronize(c10::DeviceIndex /*device*/) const override { catch_up(); }
  [[nodiscard]] const at::Generator& getDefaultGenerator(
      c10::DeviceIndex /*device*/) const override {
    static const at::Generator generator = at::make_generator<Generator>();
    return generator;
  }
};

}  // namespace limber::test

namespace at {

using namespace limber::test;

C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, TorchHooks)
C10_REGISTER_GUARD_IMPL(CUDA, Streams)
REGISTER_ALLOCATOR(kCUDA, &allocator)

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", limber::test::empty);
  library.impl("empty_strided", limber::test::empty_strided);
  library.impl("resize_", limber::test::resize);
  library.impl("copy_", limber::test::copy);
  library.impl("_copy_from", copy_back_in_place);
  library.impl("_copy_from_and_resize", copy_back);
  library.impl("native_batch_norm", limber::test::batch_norm);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  // LibTorch's portable forms of these would call the fused kernels of a real GPU.
  for (const char* name : {"convolution_backward", "native_layer_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

}  // namespace at
