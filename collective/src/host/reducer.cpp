#include "limber/collective/internal/reducer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "control/stall_detector.hpp"
#include "gloo_ring.hpp"
#include "memory_check.hpp"
#include "node_exchange.hpp"
#include "shared_memory.hpp"
#include "weighted_sum.hpp"

namespace limber {
namespace {

constexpr std::size_t kPageFloats = 1024;
// Slices start on a pair of cache lines, so that no two ranks write to one.
constexpr std::size_t kSliceFloats = 32;

// Follows a domain's gradient through Gloo, so that one exchange does for both.
struct Trailer {
  float weight, weighted_sqr, parts, flags;
};
constexpr std::size_t kTrailerFloats = sizeof(Trailer) / sizeof(float);

std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

std::string creation_tag(std::size_t size) {
  return fmt::format("the creation of {} gradients", size);
}

float fraction(double part, double whole) {
  return static_cast<float>(part / whole);
}

}  // namespace

struct Reducer::Impl {
  Impl(ControlPlane& control, bool shared_memory, const Logger& log)
      : plane(control), domain(control, shared_memory, log), node(control, domain) {
    if (domain.leaders().size() > 1) ring.emplace(plane, domain.leaders());
  }

  ControlPlane& plane;
  MemoryDomain domain;
  NodeExchange node;
  std::optional<GlooRing> ring;
  std::uint32_t buffers_made = 0;
};

// Every rank of a domain maps all their buffers, and reduces one slice of them in place.
class Reducer::Buffer final : public GradientBuffer {
 public:
  Buffer(Impl& reducer, std::size_t size)
      : reducer_(reducer),
        memory_check_(reducer.plane, creation_tag(size), size),
        size_(size),
        id_(++reducer.buffers_made) {
    const std::size_t members = reducer.domain.size();
    const std::size_t stride = round_up(size + kTrailerFloats, kPageFloats);
    memory_ = reducer.domain.map_shared(creation_tag(size), members * stride * sizeof(float));
    for (std::size_t member = 0; member < members; ++member) {
      members_.push_back(reinterpret_cast<float*>(memory_.get()) + member * stride);
    }
    own_ = members_[reducer.domain.index()];
    const std::size_t slice = round_up((size + members - 1) / members, kSliceFloats);
    begin_ = std::min(size, slice * reducer.domain.index());
    end_ = std::min(size, begin_ + slice);
    terms_.reserve(members);
    zero();  // the first touch puts the pages near this rank
  }

  std::span<float> values() override { return {own_, size_}; }

  [[nodiscard]] std::size_t bytes() const override {
    return size_ * sizeof(float) * (accumulator_ ? 2 : 1);
  }

  void zero() override { std::fill_n(own_, size_, 0.0F); }

  void accumulate(double weight) override {
    memory_check_.require_room_to_accumulate();
    if (weight <= 0) return;
    if (!accumulator_) accumulator_ = map_private(size_ * sizeof(float));
    merge(weight, accumulated());
  }

  void discard_accumulated() override { share_ = {}; }

  void weigh_norms(std::span<const float> factors) override { factors_ = factors.data(); }

  Reduction reduce(double weight, bool flag) override {
    if (share_.parts > 0) {
      merge(weight, own_);
    } else if (weight > 0) {
      share_ = {.weight = weight, .parts = 1};
    }
    share_.buffer_id = id_;
    share_.flags = flag ? 1 : 0;
    NodeExchange& node = reducer_.node;
    node.own().share = std::exchange(share_, {});

    const OperationId operation = reducer_.plane.enter(Lane::kGradients);
    node.meet(operation);
    return reducer_.ring ? reduce_between_domains(operation) : reduce_within_domain(operation);
  }

 private:
  [[nodiscard]] float* accumulated() const { return reinterpret_cast<float*>(accumulator_.get()); }

  // Writes the weighted mean of the accumulator and this micro-batch to `target`.
  void merge(double weight, float* target) {
    const double total = share_.weight + weight;
    terms_.clear();
    if (share_.parts > 0) terms_.push_back({accumulated(), fraction(share_.weight, total)});
    if (weight > 0) terms_.push_back({own_, fraction(weight, total)});
    const Norms norms = weighted_sum(terms_, {&target, 1}, 0, size_, factors_);
    if (terms_.size() > 1) share_.scatter += total * (norms.terms - norms.result);
    share_.weight = total;
    share_.parts += weight > 0 ? 1 : 0;
  }

  Reduction sum_shares() {
    Reduction sum;
    const auto slots = reducer_.node.slots();
    for (std::size_t member = 0; member < slots.size(); ++member) {
      const Share& share = slots[member].share;
      if (share.buffer_id != id_) {
        fail(mismatch(reducer_.plane.rank(), reduction_tag(id_),
                      reducer_.plane.neighbours()[member], reduction_tag(share.buffer_id)));
      }
      sum.weight += share.weight;
      sum.scatter += share.scatter;
      sum.parts += share.parts;
      sum.flagged = sum.flagged || share.flags != 0;
    }
    return sum;
  }

  // Sums this rank's slice of the members' gradients, and returns the norms of the whole. A
  // member of weight 0 is skipped rather than multiplied, since it may hold NaN.
  Norms sum_members(OperationId operation, double divisor, std::span<float* const> targets) {
    NodeExchange& node = reducer_.node;
    terms_.clear();
    for (std::size_t member = 0; member < members_.size(); ++member) {
      const double weight = node.slots()[member].share.weight;
      if (weight > 0) terms_.push_back({members_[member], fraction(weight, divisor)});
    }
    if (terms_.empty()) {
      for (float* target : targets) std::fill(target + begin_, target + end_, 0.0F);
    }
    node.own().norms =
        terms_.empty() ? Norms{} : weighted_sum(terms_, targets, begin_, end_, factors_);
    node.meet(operation);
    Norms whole;
    for (const NodeExchange::Slot& slot : node.slots()) {
      whole.terms += slot.norms.terms;
      whole.result += slot.norms.result;
    }
    return whole;
  }

  Reduction reduce_within_domain(OperationId operation) {
    Reduction result = sum_shares();
    const auto targets = members_.size() > 1 ? std::span(members_) : std::span<float*>();
    const Norms norms = sum_members(operation, result.weight, targets);
    result.scatter += result.weight * (norms.terms - norms.result);
    // Squares overflow in single precision long before the elements do.
    result.mean_sqr = std::isfinite(norms.result) ? norms.result : exact_norm(values(), factors_);
    return result;
  }

  // The domain's weighted sum goes to its leader, the leaders add theirs, and each domain scales.
  Reduction reduce_between_domains(OperationId operation) {
    NodeExchange& node = reducer_.node;
    const Reduction local = sum_shares();
    const Norms norms = sum_members(operation, 1, std::span(members_).first(1));
    if (reducer_.domain.index() == 0) {
      node.own().outcome = exchange(operation, local, local.scatter + norms.terms);
    }
    node.meet(operation);
    const Reduction result = node.slots().front().outcome;
    if (result.weight > 0) {
      const Term sum{members_.front(), fraction(1, result.weight)};
      weighted_sum({&sum, 1}, members_, begin_, end_);
    }
    node.meet(operation);
    return result;
  }

  Reduction exchange(OperationId operation, const Reduction& local, double weighted_sqr) {
    Trailer trailer{static_cast<float>(local.weight), static_cast<float>(weighted_sqr),
                    static_cast<float>(local.parts), local.flagged ? 1.0F : 0.0F};
    std::memcpy(own_ + size_, &trailer, sizeof(trailer));
    reducer_.ring->sum(operation, id_, {own_, size_ + kTrailerFloats}, memory_);
    std::memcpy(&trailer, own_ + size_, sizeof(trailer));

    // The gain scales the update, so the norm must not depend on a node's slices or processor.
    const double weight = trailer.weight;
    const double mean_sqr = weight > 0 ? exact_norm(values(), factors_) / (weight * weight) : 0;
    return {.weight = weight,
            .mean_sqr = mean_sqr,
            .scatter = trailer.weighted_sqr - weight * mean_sqr,
            .parts = static_cast<int>(trailer.parts),
            .flagged = trailer.flags > 0};
  }

  [[noreturn]] void fail(const GroupFailure& failure) {
    reducer_.plane.fail(failure);
    reducer_.plane.raise();
  }

  Impl& reducer_;
  MemoryCheck memory_check_;
  std::size_t size_;
  std::uint32_t id_;
  Mapping memory_;
  std::vector<float*> members_;
  float* own_ = nullptr;
  std::size_t begin_ = 0;  // this rank's slice
  std::size_t end_ = 0;
  Mapping accumulator_;  // the weighted mean of the micro-batches set aside
  const float* factors_ = nullptr;
  Share share_;
  std::vector<Term> terms_;
};

Reducer::Reducer(ControlPlane& plane, bool shared_memory, const Logger& log)
    : impl_(std::make_unique<Impl>(plane, shared_memory, log)) {}

Reducer::~Reducer() = default;

std::unique_ptr<GradientBuffer> Reducer::allocate(std::size_t size) {
  return std::make_unique<Buffer>(*impl_, size);
}

}  // namespace limber
