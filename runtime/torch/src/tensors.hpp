#pragma once

// What the adapter's parts do with tensors.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <istream>
#include <memory>
#include <ostream>
#include <unordered_set>

#include "double_buffer.hpp"
#include "limber/base/error.hpp"
#include "limber/runtime/gpu.hpp"
#include "limber/runtime/gradients.hpp"
#include "limber/runtime/internal/adapter.hpp"

namespace limber {

/// While it lives, operations are neither recorded by autograd nor autocast.
struct PlainArithmetic {
  c10::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

/// Such as "Float[10, 256]".
inline std::string describe(const at::Tensor& tensor) {
  return fmt::format("{}[{}]", c10::toString(tensor.scalar_type()),
                     fmt::join(tensor.sizes().vec(), ", "));
}

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Tells whether a tensor is met for the first time.
class Sieve {
 public:
  bool admits(const at::Tensor& tensor) {
    return tensor.defined() && seen_.insert(tensor.unsafeGetTensorImpl()).second;
  }

 private:
  std::unordered_set<const void*> seen_;
};

/// As an embedding's gradient may be.
inline bool is_sparse_by_rows(const at::Tensor& tensor) {
  return tensor.is_sparse() && tensor.sparse_dim() == 1;
}

/// The type in which values of that one are averaged.
inline at::ScalarType summed_as(at::ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

/// To a type in which differences neither wrap around nor lose most of their bits.
inline at::Tensor widen(const at::Tensor& values) {
  if (values.is_complex()) return values;
  return values.to(values.is_floating_point() ? summed_as(values.scalar_type()) : at::kLong);
}

/// Gradients that are also a flat tensor, whose views keep them alive.
struct FlatGradients {
  /// Collective. The type is float32 or float64, or bfloat16 on a GPU.
  FlatGradients(Job& job, std::int64_t size, at::ScalarType type, at::Device device)
      : gradients(allocate(job, size, type, device)),
        tensor(at::from_blob(
            gradients->data(), {size}, [owner = gradients](void* /*data*/) {},
            at::TensorOptions(type).device(device))) {}

  [[nodiscard]] GradientBuffer& buffer() const { return *buffer_of(*gradients); }

  std::shared_ptr<Gradients> gradients;
  at::Tensor tensor;

 private:
  static std::shared_ptr<Gradients> allocate(Job& job, std::int64_t size, at::ScalarType type,
                                             at::Device device) {
    GradientOptions options{.zero_on_advance = false};
    if (type == at::kDouble) {
      auto made = std::make_shared<Gradients>(job, 1, options);
      buffer_of(*made) = std::make_unique<DoubleBuffer>(JobView(job).plane(), size, device);
      return made;
    }
    if (type == at::kBFloat16) options.element = ElementType::kBfloat16;
    if (device.is_cuda()) options.device = Device::kCuda;
    return std::make_shared<Gradients>(job, size, options);
  }
};

/// Appends the elements and their count, for another rank.
inline void pack(const at::Tensor& tensor, std::string& bytes) {
  const at::Tensor dense = tensor.detach().cpu().contiguous();
  bytes += detail::to_bytes(dense.numel());
  bytes.append(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
}

/// Takes a value from the front of `bytes`.
template <class Value>
Value unpack(std::string_view& bytes) {
  return detail::from_bytes<Value>(std::exchange(bytes, bytes.substr(sizeof(Value))));
}

/// Takes what pack() appended, as a flat tensor on the host.
inline at::Tensor unpack(at::ScalarType type, std::string_view& bytes) {
  at::Tensor flat = at::empty({unpack<std::int64_t>(bytes)}, type);
  bytes.remove_prefix(bytes.copy(static_cast<char*>(flat.data_ptr()), flat.nbytes()));
  return flat;
}

/// The byte count, then the elements in row-major order: the same from any device or layout.
inline void save_tensor(Job& job, const at::Tensor& tensor, std::ostream& out) {
  const at::Tensor dense = tensor.detach().contiguous();
  const std::uint64_t bytes = dense.nbytes();
  if (dense.is_cuda()) return DeviceMemory(job, dense.data_ptr(), bytes).save(out);
  out.write(reinterpret_cast<const char*>(&bytes), sizeof(bytes));
  out.write(static_cast<const char*>(dense.data_ptr()), static_cast<std::streamsize>(bytes));
}

inline void load_tensor(Job& job, const at::Tensor& tensor, std::istream& in) {
  const PlainArithmetic plain;
  const at::Tensor dense = at::empty(tensor.sizes(), tensor.options());
  if (dense.is_cuda()) {
    DeviceMemory(job, dense.data_ptr(), dense.nbytes()).load(in);
  } else {
    std::uint64_t bytes = 0;
    in.read(reinterpret_cast<char*>(&bytes), sizeof(bytes));
    if (bytes != dense.nbytes()) {
      throw Error(fmt::format("{} bytes were saved for a {}", bytes, describe(tensor)));
    }
    in.read(static_cast<char*>(dense.data_ptr()), static_cast<std::streamsize>(bytes));
  }
  tensor.copy_(dense);
}

}  // namespace limber
