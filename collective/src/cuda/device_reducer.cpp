#include "device_reducer.hpp"

#include <fmt/format.h>

#include <optional>
#include <tuple>
#include <utility>

#include "control/stall_detector.hpp"

namespace limber::cuda {

// A reduction is a pass that weighs and NCCL's sum; then, once the round's tally is summed too, a
// pass that divides. A single replica knows the whole weight, so its first pass gives the mean.
class DeviceReducer::Buffer final : public GradientBuffer {
 public:
  // The accumulator comes now, so that a batch which fits is not undone by the first halved step.
  Buffer(DeviceReducer& reducer, const DeviceLayout& layout)
      : reducer_(reducer),
        context_(reducer.context_),
        layout_(layout),
        trainer_stream_(static_cast<CUstream>(layout.stream)),
        id_(++reducer.buffers_made_),
        groups_(groups_of(layout.size)),
        blocks_(blocks_for(groups_)),
        gradient_(context_.allocate(gradient_bytes())),
        accumulator_(context_.allocate(accumulator_bytes())),
        accumulated_squares_(context_.allocate(blocks_ * sizeof(double))),
        event_(context_.make_event()) {
    context_.zero(gradient_.get(), gradient_bytes(), trainer_stream_);
    // From here on the trainer may use it on any stream.
    context_.record(event_.get(), trainer_stream_);
    context_.wait_until([this] { return context_.done(event_.get()); }, "zeroing the Gradients");
    reducer_.tally_.reserve(blocks_);
  }

  ~Buffer() override {
    reducer_.tally_.release(blocks_);
    try {
      if (place_) reducer_.drop_round();
      reducer_.settle();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next use of the GPU reports it
    }
  }

  std::span<float> values() override {
    throw UsageError("Gradients::span is only for the host; on a GPU, use data()");
  }

  void* data() override { return gradient_.get(); }

  [[nodiscard]] std::size_t bytes() const override {
    return gradient_bytes() + accumulator_bytes();
  }

  void zero() override { context_.zero(gradient_.get(), gradient_bytes(), trainer_stream_); }

  void accumulate(double weight) override {
    if (weight <= 0) return;
    context_.launch(add(Pass::Kind::kAccumulate, weight, share_.weight + weight), trainer_stream_);
  }

  void discard_accumulated() override {
    share_ = {};
    totals_.reset();
    if (place_) reducer_.drop_round();
    // Nobody will wait for that reduction, and it must not write over the next gradient.
    if (std::exchange(dropped_, false) && reducer_.takes_work()) {
      context_.order(own_stream(), trainer_stream_, event_.get());
    }
  }

  void weigh_norms(std::span<const float> factors) override { norm_factors_ = factors.data(); }

  void queue_reduce(double weight, bool flag) override {
    if (place_ || totals_) return;
    place_ = reducer_.tally_.add_row(blocks_);
    reducer_.round_.push_back(this);
    reducer_.busy_ = true;

    Communicator* const peers = reducer_.communicator_.get();
    Pass pass = add(Pass::Kind::kContribute, weight, peers ? 1 : share_.weight + weight);
    pass.share = std::exchange(share_, {});
    pass.share.flags = flag ? 1 : 0;
    pass.share.buffer_id = id_;
    pass.share.buffer_id_sqr = id_ * id_;
    pass.share.serial = serial_ = ++reducer_.reductions_queued_;

    // reduce() raises a failure.
    if (!reducer_.takes_work()) return;
    context_.order(trainer_stream_, own_stream(), event_.get());
    context_.launch(pass, own_stream());
    if (peers == nullptr) return;
    const auto type = layout_.bfloat16 ? Summand::Type::kBfloat16 : Summand::Type::kFloat;
    std::ignore = peers->queue_sum({gradient_.get(), layout_.size, type}, own_stream());
  }

  Reduction reduce(double weight, bool flag) override {
    queue_reduce(weight, flag);
    if (!totals_) reducer_.finish_round();
    const auto [sum, weighted_squares, mean_squares] = *std::exchange(totals_, std::nullopt);
    return {.weight = sum.weight,
            .mean_sqr = mean_squares,
            .scatter = weighted_squares - sum.weight * mean_squares,
            .parts = static_cast<int>(sum.parts),
            .flagged = sum.flags > 0};
  }

  void queue_average() const { context_.launch(blank(Pass::Kind::kAverage), own_stream()); }

  void collect() {
    totals_ = reducer_.tally_.read(*place_);
    check_whole(totals_->share);
  }

  void leave_round(bool dropped) {
    place_.reset();
    dropped_ = dropped;
  }

 private:
  [[nodiscard]] CUstream own_stream() const { return reducer_.stream_.get(); }
  [[nodiscard]] std::size_t accumulator_bytes() const { return groups_ * kGroup * sizeof(float); }
  [[nodiscard]] std::size_t gradient_bytes() const {
    return accumulator_bytes() / (layout_.bfloat16 ? 2 : 1);
  }

  [[nodiscard]] Pass blank(Pass::Kind kind) const {
    return {.kind = kind,
            .bfloat16 = layout_.bfloat16,
            .blocks = blocks_,
            .groups = groups_,
            .gradient = gradient_.get(),
            .accumulator = static_cast<float*>(accumulator_.get()),
            .accumulated_squares = static_cast<double*>(accumulated_squares_.get()),
            .norm_factors = norm_factors_,
            .row = place_ ? reducer_.tally_.on_device(*place_) : TallyRow()};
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

  void check_whole(const Share& sum) const {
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

  DeviceReducer& reducer_;
  const Context& context_;
  DeviceLayout layout_;
  CUstream trainer_stream_;
  double id_;
  std::size_t groups_;
  unsigned blocks_;
  Memory gradient_;
  Memory accumulator_;  // the weighted mean of the micro-batches set aside
  Memory accumulated_squares_;
  Event event_;
  const float* norm_factors_ = nullptr;
  Share share_;
  double serial_ = 0;
  std::optional<Tally::Place> place_;    // while it is in the round
  std::optional<Tally::Totals> totals_;  // from the round's end until its reduce()
  bool dropped_ = false;                 // with its round
};

DeviceReducer::DeviceReducer(ControlPlane& plane, const Context& context)
    : plane_(plane), context_(context), stream_(context.make_stream()), tally_(context) {
  if (plane.size() == 1) return;
  communicator_ = std::make_unique<Communicator>(plane, context);
  if (!communicator_->connect()) plane.raise();
}

std::unique_ptr<GradientBuffer> DeviceReducer::allocate(const DeviceLayout& layout) {
  if (!round_.empty()) throw UsageError("Gradients cannot be made while a reduction is under way");
  settle();  // the tally may move
  return std::make_unique<Buffer>(*this, layout);
}

void DeviceReducer::finish_round() {
  // However this ends, no buffer counts as dropped: the trainer's stream must stay free of a
  // stalled one.
  const auto leave = [](DeviceReducer* self) {
    for (Buffer* buffer : std::exchange(self->round_, {})) buffer->leave_round(false);
    self->tally_.clear();
  };
  const std::unique_ptr<DeviceReducer, decltype(leave)> leaving(this);

  if (communicator_) {
    // The tally goes last, in a kernel of its own, and so vouches for the gradients.
    if (!communicator_->queue_sum(tally_.summand(), stream_.get())) plane_.raise();
    for (const Buffer* buffer : round_) buffer->queue_average();
  }
  tally_.queue_download(stream_.get());
  if (!drain()) plane_.raise();
  busy_ = false;
  for (Buffer* buffer : round_) buffer->collect();
}

void DeviceReducer::drop_round() {
  for (Buffer* buffer : std::exchange(round_, {})) buffer->leave_round(true);
  tally_.clear();
}

bool DeviceReducer::drain() {
  if (communicator_) return communicator_->wait_for(stream_.get());
  context_.wait_until([this] { return context_.done(stream_.get()); }, kReductionTag);
  return true;
}

void DeviceReducer::settle() {
  if (!std::exchange(busy_, false) || drain()) return;
  context_.wait_until([this] { return context_.done(stream_.get()); }, "an aborted reduction");
}

}  // namespace limber::cuda
