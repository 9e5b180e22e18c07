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
class SharedBuffers final : public StepCompanion {
 public:
  /// Collective. None of the buffers is empty.
  SharedBuffers(Job& job, std::string model, const NamedTensors& buffers, at::Device device)
      : runtime_(job), model_(std::move(model)) {
    std::map<at::ScalarType, std::int64_t> sizes;
    for (const auto& [name, buffer] : buffers) {
      const at::Tensor real = buffer.is_complex() ? at::view_as_real(buffer) : buffer;
      Kind& kind = kinds_[real.scalar_type()];
      kind.names.push_back(name);
      kind.buffers.push_back(real);
      sizes[summed_as(real.scalar_type())] += real.numel();
    }
    for (const auto& [type, size] : sizes) changes_.try_emplace(type, job, size, type, device);
    std::map<at::ScalarType, std::int64_t> offsets;
    for (auto& [type, kind] : kinds_) {
      kind.before = Copy(kind.buffers, device);
      kind.after = Copy(kind.buffers, device);
      std::int64_t& offset = offsets[summed_as(type)];
      kind.change = changes_.at(summed_as(type)).tensor.narrow(0, offset, kind.before.flat.numel());
      offset += kind.change.numel();
    }
  }

  void begin_micro_batch(StepView /*step*/) override {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      in_step_ ? at::_foreach_copy_(kind.buffers, kind.before.parts)
               : at::_foreach_copy_(kind.before.parts, kind.buffers);
    }
    in_step_ = true;
  }

  void end_micro_batch(StepView step) override {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      at::_foreach_copy_(kind.after.parts, kind.buffers);
      kind.change.copy_(widen(kind.after.flat).sub(widen(kind.before.flat)));
      // An infinity or a NaN that stays, as in a mask, is no change.
      const at::Tensor& before = kind.before.flat;
      kind.change.masked_fill_(kind.after.flat.eq(before).logical_or_(before.isnan()), 0);
    }
    for (const auto& [type, changes] : changes_) {
      step.is_last() ? changes.buffer().queue_reduce(step.weight(), false)
                     : changes.buffer().accumulate(step.weight());
    }
  }

  /// False unless the mean change is finite.
  bool reduce(StepView step) override {
    double squares = 0;
    for (const auto& [type, changes] : changes_) {
      squares += changes.buffer().reduce(step.weight(), false).mean_sqr;
    }
    if (!std::isfinite(squares) && !explained_) explain_infinities();
    return std::isfinite(squares);
  }

  void accept_step() override {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      const at::Tensor change =
          at::isFloatingType(type) ? kind.change : kind.change.round().to(at::kLong);
      kind.after.flat.copy_(widen(kind.before.flat).add(change));
      at::_foreach_copy_(kind.buffers, kind.after.parts);
    }
    in_step_ = false;
  }

  void roll_back() override {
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
    std::vector<std::string> names;
    std::vector<at::Tensor> buffers;
    Copy before;
    Copy after;
    at::Tensor change;
  };

  static std::int64_t count_elements(const std::vector<at::Tensor>& tensors) {
    std::int64_t count = 0;
    for (const at::Tensor& tensor : tensors) {
      count += tensor.numel();
    }
    return count;
  }

  // A running minimum or maximum starts from one, and would have every step skipped.
  void explain_infinities() {
    const PlainArithmetic plain;
    for (const auto& [type, kind] : kinds_) {
      for (std::size_t at = 0; at < kind.names.size(); ++at) {
        const at::Tensor& before = kind.before.parts[at];
        if (!before.isinf().logical_and(kind.after.parts[at].isfinite()).any().item<bool>())
          continue;
        explained_ = true;
        runtime_.job_log().warn(
            "model \"{0}\": {1} was infinite, so its changes have no mean; say how they combine, "
            "as in TorchOptions{{.merge = {{{{\"{1}\", limber::Merge::{2}}}}}}}",
            model_, kind.names[at], before.isposinf().any().item<bool>() ? "kMin" : "kMax");
      }
    }
  }

  JobView runtime_;
  std::string model_;
  std::map<at::ScalarType, FlatGradients> changes_;  // by the type in which they are averaged
  std::map<at::ScalarType, Kind> kinds_;
  bool in_step_ = false;
  bool explained_ = false;
};

}  // namespace limber
