#include "buckets.hpp"

#include <ATen/ceil_div.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <ranges>

namespace limber {
namespace {

namespace autograd = torch::autograd;

// Any weighted mean of it is above 0, in bfloat16 too, and its square adds nothing to a norm.
constexpr float kUsed = 0x1p-80F;

std::int64_t aligned(std::int64_t size) {
  return at::round_up(size, Buckets::kAlignment);
}

at::ScalarType reduced_as(const at::Tensor& parameter) {
  const at::ScalarType type = parameter.scalar_type();
  return type == at::kBFloat16 && parameter.is_cuda() ? type : summed_as(type);
}

// Autograd calls a hook on the stream of the forward operation, but reductions follow the default
// stream. This puts that one behind the hook's work so far, and makes it current for a scope.
class OnDefaultStream {
 public:
  explicit OnDefaultStream(at::Device device) {
    if (device.is_cpu()) return;
    const c10::impl::VirtualGuardImpl streams(device.type());
    const c10::Stream producer = streams.getStream(device);
    const c10::Stream reduced = streams.getDefaultStream(device);
    if (producer == reduced) return;
    c10::Event produced(device.type());
    produced.record(producer);
    produced.block(reduced);
    guard_.reset_stream(reduced);
  }

 private:
  c10::OptionalStreamGuard guard_;
};

}  // namespace

class Buckets::Hook final : public autograd::PostAccumulateGradHook {
 public:
  Hook(Buckets& owner, std::size_t bucket, std::size_t slot)
      : owner_(owner), bucket_(bucket), slot_(slot) {}

  void operator()(const at::Tensor& /*parameter*/) override {
    owner_.note_gradient(bucket_, slot_);
  }

 private:
  Buckets& owner_;
  std::size_t bucket_;
  std::size_t slot_;
};

Buckets::Buckets(Job& job, std::vector<at::Tensor> parameters, std::size_t bucket_bytes)
    : runtime_(job), parameters_(std::move(parameters)) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kDouble}) {
    std::vector<Slot> slots;
    std::int64_t size = 0;
    for (const at::Tensor& parameter : std::views::reverse(parameters_)) {
      if (reduced_as(parameter) != type) continue;
      slots.push_back({.parameter = parameter, .offset = size});
      size += aligned(parameter.numel());
      if (size * c10::elementSize(type) >= bucket_bytes) {
        add_bucket(job, std::exchange(slots, {}), std::exchange(size, 0), type);
      }
    }
    if (!slots.empty()) add_bucket(job, std::move(slots), size, type);
  }
  // Last, since the destructor that removes them does not run if a collective throws.
  for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    for (std::size_t slot = 0; slot < buckets_[bucket].slots.size(); ++slot) {
      autograd::impl::set_post_acc_grad_hooks(buckets_[bucket].slots[slot].parameter,
                                              std::make_unique<Hook>(*this, bucket, slot));
    }
  }
}

Buckets::~Buckets() {
  for (const at::Tensor& parameter : parameters_) {
    autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
  }
}

void Buckets::add_bucket(Job& job, std::vector<Slot> slots, std::int64_t size,
                         at::ScalarType type) {
  const at::Tensor first = slots.front().parameter;
  const FlatGradients flat(job, size + 2 * std::ssize(slots), type, first.device());
  for (Slot& slot : slots) {
    const at::Tensor& parameter = slot.parameter;
    const at::Tensor part = flat.tensor.narrow(0, slot.offset, parameter.numel());
    // In the parameter's own layout, such as channels-last. Detached, as zero_grad(false) needs.
    slot.view = (parameter.is_non_overlapping_and_dense()
                     ? part.as_strided(parameter.sizes(), parameter.strides())
                     : part.view(parameter.sizes()))
                    .variable_data();
  }
  Bucket& bucket = buckets_.emplace_back(Bucket{.flat = flat,
                                                .slots = std::move(slots),
                                                .marks = flat.tensor.slice(0, size),
                                                .offset = padded_size()});
  // Only the training thread may use the control plane, which carries float64.
  if (first.is_cuda() || type == at::kDouble) return;
  std::unique_ptr<GradientBuffer>& buffer = buffer_of(*flat.gradients);
  auto early = std::make_unique<EarlyBuffer>(runtime_.plane(), std::move(buffer));
  bucket.host_buffer = early.get();
  buffer = std::move(early);
}

bool Buckets::holds_exactly(std::span<const at::Tensor> parameters) const {
  return std::ranges::equal(parameters, parameters_, &at::Tensor::is_same);
}

bool Buckets::is_taken(const at::Tensor& parameter) {
  return autograd::impl::post_acc_grad_hooks(parameter) != nullptr;
}

std::vector<Buckets::Extent> Buckets::extents() const {
  std::vector<Extent> found;
  for (const Bucket& bucket : buckets_) {
    for (const Slot& slot : bucket.slots)
      found.push_back({slot.parameter, bucket.offset + slot.offset});
  }
  return found;
}

std::int64_t Buckets::padded_size() const {
  if (buckets_.empty()) return 0;
  return buckets_.back().offset + aligned(buckets_.back().flat.tensor.numel());
}

void Buckets::weigh_norms(std::span<const float> factors) {
  for (const Bucket& bucket : buckets_) {
    bucket.flat.buffer().weigh_norms(
        factors.empty() ? factors : factors.subspan(bucket.offset, bucket.flat.tensor.numel()));
  }
}

void Buckets::Slot::adopt_gradient() const {
  at::Tensor& gradient = parameter.mutable_grad();
  if (!gradient.defined() || gradient.is_same(view)) return;
  const PlainArithmetic plain;
  view.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient);
  if (!converts()) gradient = view;
}

void Buckets::Slot::publish(bool used) const {
  at::Tensor& gradient = parameter.mutable_grad();
  gradient = used ? view.to(parameter.scalar_type()) : at::Tensor();
}

bool Buckets::Bucket::all_dense() const {
  return std::ranges::all_of(
      slots, [](const Slot& slot) { return slot.parameter.grad().defined() && !slot.sparse; });
}

void Buckets::Bucket::complete() {
  const PlainArithmetic plain;
  marks.fill_(kUsed);
  const std::int64_t count = std::ssize(slots);
  for (std::int64_t index = 0; index < count; ++index) {
    Slot& slot = slots[index];
    const at::Tensor& gradient = slot.parameter.grad();
    slot.sparse = gradient.defined() && gradient.is_cpu() && is_sparse_by_rows(gradient);
    slot.adopt_gradient();
    if (slot.view.is_cpu() && (slot.sparse || !gradient.defined())) marks[count + index].zero_();
    if (gradient.defined()) continue;
    slot.view.zero_();
    marks[index].zero_();
  }
}

void Buckets::note_gradient(std::size_t bucket, std::size_t slot) {
  if (bucket < started_) {
    throw UsageError(
        "a parameter got a second gradient in one backward pass, after its reduction had begun; "
        "set TorchOptions::overlap to false");
  }
  Slot& arrival = buckets_[bucket].slots[slot];
  // Otherwise it is left as it came, for a later backward pass to add to.
  const bool may_stay_sparse = arrival.view.is_cpu() && arrival.parameter.grad().is_sparse();
  if (!arrival.converts() && !may_stay_sparse) arrival.adopt_gradient();
  const OnDefaultStream ordered(arrival.view.device());
  if (!overlap_weight_ || std::exchange(arrival.arrived, true)) return;
  ++buckets_[bucket].arrivals;
  start_complete_buckets();
}

// The last bucket is left to step.reduce, since nothing remains for it to overlap with.
void Buckets::start_complete_buckets() {
  for (; started_ + 1 < buckets_.size(); ++started_) {
    Bucket& bucket = buckets_[started_];
    if (bucket.arrivals < bucket.slots.size()) return;
    bucket.complete();
    const bool flag = started_ == 0 && runtime_.has_urgent_vote();
    if (bucket.host_buffer != nullptr) {
      bucket.host_buffer->start(thread_, *overlap_weight_, flag);
    } else {
      bucket.flat.buffer().queue_reduce(*overlap_weight_, flag);
    }
  }
}

Buckets::Overlap::Overlap(Buckets& buckets, double weight) : buckets_(buckets) {
  buckets_.overlap_weight_ = weight;
}

Buckets::Overlap::~Overlap() {
  buckets_.overlap_weight_.reset();
  buckets_.started_ = 0;
  for (Bucket& bucket : buckets_.buckets_) {
    if (bucket.host_buffer != nullptr) bucket.host_buffer->abandon();
    bucket.arrivals = 0;
    for (Slot& slot : bucket.slots) slot.arrived = false;
  }
}

void Buckets::collect(std::vector<Gradients*>& list) {
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    if (index >= started_) buckets_[index].complete();
    list.push_back(buckets_[index].flat.gradients.get());
  }
}

std::vector<at::Tensor> Buckets::publish(bool counted) {
  std::vector<at::Tensor> sparse;
  for (const Bucket& bucket : buckets_) {
    if (counted && bucket.all_dense()) {  // which spares a GPU's host the wait for the marks
      for (const Slot& slot : bucket.slots) {
        if (slot.converts()) slot.publish(true);
      }
      continue;
    }
    const at::Tensor marks = bucket.marks.to(at::kCPU, at::kFloat);
    const float* mark = marks.const_data_ptr<float>();
    for (const Slot& slot : bucket.slots) {
      slot.publish(*mark > 0);
      if (*mark > 0 && mark[bucket.slots.size()] == 0) sparse.push_back(slot.parameter);
      ++mark;
    }
  }
  return sparse;
}

}  // namespace limber
