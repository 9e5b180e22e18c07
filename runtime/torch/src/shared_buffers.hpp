#pragma once

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>
#include <map>
#include <vector>

#include "limber/runtime/internal/adapter.hpp"
#include "tensors.hpp"

namespace limber {

/// Keeps a module's buffers, such as batch norm's statistics, equal on all ranks. Each micro-batch
/// starts from their values at the step's start, and the step moves them by the weighted mean of
/// what its micro-batches changed. So they move once a step however it is split.
class SharedBuffers {
 public:
  /// Collective. There is at least one element in `buffers`.
  SharedBuffers(Job& job, const std::vector<at::Tensor>& buffers, at::Device device)
      : changes_(job, count_elements(buffers), at::kFloat, device) {
    for (const at::Tensor& buffer : buffers) {
      const at::Tensor real = buffer.is_complex() ? at::view_as_real(buffer) : buffer;
      kinds_[real.scalar_type()].buffers.push_back(real);
    }
    std::int64_t offset = 0;
    for (auto& [type, kind] : kinds_) {
      kind.before = Copy(kind.buffers, device);
      kind.after = Copy(kind.buffers, device);
      kind.change = changes_.tensor.narrow(0, offset, kind.before.flat.numel());
      offset += kind.change.numel();
    }
  }

  void begin_micro_batch() {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      in_step_ ? at::_foreach_copy_(kind.buffers, kind.before.parts)
               : at::_foreach_copy_(kind.before.parts, kind.buffers);
    }
    in_step_ = true;
  }

  void end_micro_batch(double weight, bool last) {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      at::_foreach_copy_(kind.after.parts, kind.buffers);
      kind.change.copy_(widen(kind.after.flat).sub(widen(kind.before.flat)));
      // An infinity or a NaN that stays, as in a mask, is no change.
      const at::Tensor& before = kind.before.flat;
      kind.change.masked_fill_(kind.after.flat.eq(before).logical_or_(before.isnan()), 0);
    }
    last ? buffer().queue_reduce(weight, false) : buffer().accumulate(weight);
  }

  /// Collective. Whether the mean change is finite.
  bool reduce(double weight) { return std::isfinite(buffer().reduce(weight, false).mean_sqr); }

  void accept_step() {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      const at::Tensor change =
          at::isFloatingType(type) ? kind.change : kind.change.round().to(at::kLong);
      kind.after.flat.copy_(widen(kind.before.flat).add(change));
      at::_foreach_copy_(kind.buffers, kind.after.parts);
    }
    in_step_ = false;
  }

  void roll_back() {
    if (!std::exchange(in_step_, false)) return;
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) at::_foreach_copy_(kind.buffers, kind.before.parts);
  }

 private:
  // Room for several tensors of one type, end to end.
  struct Copy {
    Copy() = default;
    Copy(const std::vector<at::Tensor>& tensors, at::Device device)
        : flat(at::empty({count_elements(tensors)}, tensors.front().options().device(device))) {
      std::int64_t offset = 0;
      for (const at::Tensor& tensor : tensors) {
        parts.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
        offset += tensor.numel();
      }
    }

    at::Tensor flat;
    std::vector<at::Tensor> parts;
  };

  // The buffers of one element type.
  struct Kind {
    std::vector<at::Tensor> buffers;
    Copy before;
    Copy after;
    at::Tensor change;
  };

  static std::int64_t count_elements(const std::vector<at::Tensor>& tensors) {
    std::int64_t count = 0;
    for (const at::Tensor& tensor : tensors) {
      count += tensor.numel() * (tensor.is_complex() ? 2 : 1);
    }
    return count;
  }

  // To a type in which differences neither wrap around nor lose most of their bits.
  static at::Tensor widen(const at::Tensor& values) {
    return values.to(values.is_floating_point()
                         ? c10::promoteTypes(values.scalar_type(), at::kFloat)
                         : at::kLong);
  }

  [[nodiscard]] GradientBuffer& buffer() const { return *buffer_of(*changes_.gradients); }

  FlatGradients changes_;
  std::map<at::ScalarType, Kind> kinds_;
  bool in_step_ = false;
};

}  // namespace limber
