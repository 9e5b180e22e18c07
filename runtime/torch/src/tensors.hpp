#pragma once

// What the adapter's parts do with tensors.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fmt/format.h>

#include <istream>
#include <memory>
#include <ostream>

#include "limber/base/error.hpp"
#include "limber/runtime/gpu.hpp"
#include "limber/runtime/gradients.hpp"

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

/// Gradients that are also a flat tensor, whose views keep them alive.
struct FlatGradients {
  /// Collective.
  FlatGradients(Job& job, std::int64_t size, at::ScalarType type, at::Device device)
      : gradients(std::make_shared<Gradients>(
            job, size,
            GradientOptions{
                .zero_on_advance = false,
                .element = type == at::kBFloat16 ? ElementType::kBfloat16 : ElementType::kFloat32,
                .device = device.is_cuda() ? Device::kCuda : Device::kHost})),
        tensor(at::from_blob(
            gradients->data(), {size}, [owner = gradients](void* /*data*/) {},
            at::TensorOptions(type).device(device))) {}

  std::shared_ptr<Gradients> gradients;
  at::Tensor tensor;
};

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
