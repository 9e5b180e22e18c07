#include "device_reducer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace limber::cuda {
namespace {

std::size_t divide_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace

// A reduction is a pass that weighs, NCCL's sums, a pass that divides, and a copy of the tally.
// A single replica knows the whole weight, so its first pass gives the mean.
class DeviceReducer::Buffer final : public GradientBuffer {
 public:
  Buffer(DeviceReducer& reducer, const DeviceLayout& layout)
      : reducer_(reducer),
        context_(reducer.context_),
        layout_(layout),
        trainer_stream_(static_cast<CUstream>(layout.stream)),
        id_(++reducer.buffers_made_),
        groups_(divide_up(layout.size, kGroup)),
        blocks_(
            static_cast<unsigned>(std::min<std::size_t>(divide_up(groups_, kThreads), kMaxBlocks))),
        gradient_(context_.allocate(gradient_bytes())),
        tally_(context_.allocate(tally_bytes())),
        host_tally_(context_.allocate_pinned(tally_bytes())),
        event_(context_.make_event()) {
    context_.zero(gradient_.get(), gradient_bytes(), trainer_stream_);
    // From here on the trainer may use it on any stream.
    context_.record(event_.get(), trainer_stream_);
    context_.wait_until([this] { return context_.done(event_.get()); }, "zeroing the Gradients");
  }

  ~Buffer() override {
    if (!in_flight_) return;
    try {
      std::ignore = reducer_.drain();
      context_.wait_until([this] { return context_.done(own_stream()); }, "a dropped reduction");
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next use of the GPU reports it
    }
  }

  std::span<float> values() override {
    throw UsageError("Gradients::span is only for the host; on a GPU, use data()");
  }

  void* data() override { return gradient_.get(); }

  [[nodiscard]] std::size_t bytes() const override {
    return gradient_bytes() + (accumulator_ ? accumulator_bytes() : 0);
  }

  void zero() override { context_.zero(gradient_.get(), gradient_bytes(), trainer_stream_); }

  void accumulate(double weight) override {
    if (weight <= 0) return;
    if (!accumulator_) accumulator_ = context_.allocate(accumulator_bytes());
    context_.launch(add(Pass::Kind::kAccumulate, weight, share_.weight + weight), trainer_stream_);
  }

  void discard_accumulated() override {
    share_ = {};
    // Nobody will wait for that reduction, and it must not write over the next gradient.
    if (std::exchange(queued_, false)) context_.order(own_stream(), trainer_stream_, event_.get());
  }

  void weigh_norms(std::span<const float> factors) override { norm_factors_ = factors.data(); }

  void queue_reduce(double weight, bool flag) override {
    if (std::exchange(queued_, true)) return;
    in_flight_ = true;
    Communicator* const peers = reducer_.communicator_.get();
    Pass pass = add(Pass::Kind::kContribute, weight, peers ? 1 : share_.weight + weight);
    pass.share = std::exchange(share_, {});
    pass.share.flags = flag ? 1 : 0;
    pass.share.buffer_id = id_;
    pass.share.buffer_id_sqr = id_ * id_;
    pass.share.serial = serial_ = ++reducer_.reductions_queued_;

    context_.order(trainer_stream_, own_stream(), event_.get());
    context_.launch(pass, own_stream());
    if (peers != nullptr) {
      using Type = Summand::Type;
      const Summand gradient{gradient_.get(), layout_.size,
                             layout_.bfloat16 ? Type::kBfloat16 : Type::kFloat};
      const Summand tally{tally_.get(), kShareDoubles + blocks_, Type::kDouble};
      // The tally goes second, in a kernel of its own, and so vouches for the gradient.
      if (!peers->queue_sum(gradient, own_stream()) || !peers->queue_sum(tally, own_stream())) {
        return;  // reduce() raises it
      }
      context_.launch(blank(Pass::Kind::kAverage), own_stream());
    }
    context_.copy_to_host(host_tally_.get(), tally_.get(), tally_bytes(), own_stream());
  }

  Reduction reduce(double weight, bool flag) override {
    queue_reduce(weight, flag);
    // If this throws, the trainer's stream must stay free of the stalled one.
    queued_ = false;
    if (!reducer_.drain()) reducer_.plane_.raise();
    in_flight_ = false;
    return read_tally();
  }

 private:
  [[nodiscard]] CUstream own_stream() const { return reducer_.stream_.get(); }
  [[nodiscard]] std::size_t accumulator_bytes() const { return groups_ * kGroup * sizeof(float); }
  [[nodiscard]] std::size_t gradient_bytes() const {
    return accumulator_bytes() / (layout_.bfloat16 ? 2 : 1);
  }
  [[nodiscard]] std::size_t tally_bytes() const {
    return (kShareDoubles + 2 * blocks_) * sizeof(double);
  }

  [[nodiscard]] Pass blank(Pass::Kind kind) const {
    return {.kind = kind,
            .bfloat16 = layout_.bfloat16,
            .blocks = blocks_,
            .size = layout_.size,
            .groups = groups_,
            .gradient = gradient_.get(),
            .accumulator = static_cast<float*>(accumulator_.get()),
            .norm_factors = norm_factors_,
            .tally = static_cast<double*>(tally_.get())};
  }

  // Counts the micro-batch in. The pass gives the weighted sum of all so far, over `divisor`.
  Pass add(Pass::Kind kind, double weight, double divisor) {
    Pass pass = blank(kind);
    pass.accumulated = share_.parts > 0;
    pass.weight = weight;
    if (divisor > 0) {
      pass.kept = static_cast<float>(share_.weight / divisor);
      pass.coefficient = static_cast<float>(weight / divisor);
    }
    share_.weight += weight;
    share_.parts += weight > 0 ? 1 : 0;
    return pass;
  }

  void check_whole(const Share& sum) {
    ControlPlane& plane = reducer_.plane_;
    // A peer's aborted kernel still signals its neighbours, whose own then end with no error.
    if (sum.serial != plane.size() * serial_) {
      plane.fail({GroupFailure::Kind::kPeerLost,
                  fmt::format("rank {} got an incomplete sum in {}: a peer has aborted NCCL",
                              plane.rank(), kReductionTag)});
      plane.raise();
    }
    if (sum.buffer_id != plane.size() * id_ || sum.buffer_id_sqr != plane.size() * id_ * id_) {
      plane.fail({GroupFailure::Kind::kMismatch,
                  fmt::format("ranks called different collectives: rank {} is in {} of the GPU's "
                              "Gradients number {}, but another rank is not",
                              plane.rank(), kReductionTag, id_)});
      plane.raise();
    }
  }

  Reduction read_tally() {
    const auto& sum = *static_cast<const Share*>(host_tally_.get());
    check_whole(sum);
    const double* const weighted = static_cast<const double*>(host_tally_.get()) + kShareDoubles;
    const double* const mean = weighted + blocks_;
    const double mean_sqr = std::accumulate(mean, mean + blocks_, 0.0);
    return {.weight = sum.weight,
            .mean_sqr = mean_sqr,
            .scatter = std::accumulate(weighted, mean, 0.0) - sum.weight * mean_sqr,
            .parts = static_cast<int>(sum.parts),
            .flagged = sum.flags > 0};
  }

  DeviceReducer& reducer_;
  const Context& context_;
  DeviceLayout layout_;
  CUstream trainer_stream_;
  double id_;
  std::size_t groups_;
  unsigned blocks_;
  Memory gradient_;
  Memory accumulator_;  // the weighted mean of the micro-batches set aside
  Memory tally_;
  Memory host_tally_;
  Event event_;
  const float* norm_factors_ = nullptr;
  Share share_;
  double serial_ = 0;
  bool queued_ = false;     // a reduction awaits its reduce()
  bool in_flight_ = false;  // the reducer's stream may still use this memory
};

DeviceReducer::DeviceReducer(ControlPlane& plane, const Context& context)
    : plane_(plane), context_(context), stream_(context.make_stream()) {
  if (plane.size() == 1) return;
  communicator_ = std::make_unique<Communicator>(plane, context);
  if (!communicator_->connect()) plane.raise();
}

std::unique_ptr<GradientBuffer> DeviceReducer::allocate(const DeviceLayout& layout) {
  return std::make_unique<Buffer>(*this, layout);
}

bool DeviceReducer::drain() {
  if (communicator_) return communicator_->wait_for(stream_.get());
  context_.wait_until([this] { return context_.done(stream_.get()); }, kReductionTag);
  return true;
}

}  // namespace limber::cuda
