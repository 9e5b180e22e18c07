#include "limber/collective/internal/reducer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "control/stall_detector.hpp"
#include "memory_check.hpp"
#include "node_exchange.hpp"
#include "portable_math.hpp"
#include "rail.hpp"
#include "shared_memory.hpp"
#include "weighted_sum.hpp"

namespace limber {
namespace {

constexpr std::size_t kPageFloats = 1024;
// Slices start on a pair of cache lines, so that no two ranks write to one.
constexpr std::size_t kSliceFloats = 32;

// Below this, a further rail's messages cost more than it takes off the others.
constexpr std::size_t kMinRailFloats = 16 * 1024;
// Further rails are given up beyond this, since every rank is sent the addresses of all links.
constexpr std::size_t kMaxLinks = 4096;

std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

std::pair<std::size_t, std::size_t> slice_of(std::size_t size, std::size_t index,
                                             std::size_t count) {
  const std::size_t slice = round_up((size + count - 1) / count, kSliceFloats);
  return {std::min(size, slice * index), std::min(size, slice * (index + 1))};
}

std::string creation_tag(std::size_t size) {
  return fmt::format("the creation of {} gradients", size);
}

float fraction(double part, double whole) {
  return static_cast<float>(part / whole);
}

}  // namespace

struct Reducer::Impl {
  Impl(ControlPlane& control, bool shared_memory, const Logger& log, Wire wire)
      : plane(control), domain(control, shared_memory, log), node(control, domain) {
    const std::vector<std::vector<int>>& domains = domain.domains();
    if (domains.size() == 1) return;
    rails = std::clamp<std::size_t>(kMaxLinks / (domains.size() * (domains.size() - 1)), 1,
                                    std::ranges::min(domains, {}, &std::vector<int>::size).size());
    std::vector<int> members;
    if (std::cmp_less(domain.index(), rails)) {
      for (const std::vector<int>& ranks : domains) members.push_back(ranks[domain.index()]);
    }
    plane.barrier(fmt::format("the set-up of network.wire = {}",
                              wire == Wire::kFloat32 ? "float32" : "bfloat16"));
    rail = std::make_unique<Rail>(plane, members, plane.num_nodes() > 1 ? wire : Wire::kFloat32);
  }

  ControlPlane& plane;
  MemoryDomain domain;
  NodeExchange node;
  std::size_t rails = 0;  // at most as many as the smallest domain has ranks
  std::unique_ptr<Rail> rail;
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
    const std::size_t stride = round_up(std::max<std::size_t>(size, 1), kPageFloats);
    memory_ = reducer.domain.map_shared(creation_tag(size), members * stride * sizeof(float));
    for (std::size_t member = 0; member < members; ++member) {
      members_.push_back(reinterpret_cast<float*>(memory_.get()) + member * stride);
    }
    own_ = members_[reducer.domain.index()];
    const std::size_t index = reducer.domain.index();
    std::tie(begin_, end_) = slice_of(size, index, members);
    rails_ = std::min(std::max<std::size_t>(1, size / kMinRailFloats), reducer.rails);
    if (index < rails_) {
      const auto [begin, end] = slice_of(size, index, rails_);
      plan_ = reducer.rail->plan(begin, end);
    }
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
    return reducer_.rail ? reduce_between_domains(operation) : reduce_within_domain(operation);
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
      const Offering& share = slots[member].share;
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

  // A member of weight 0 is skipped rather than multiplied, since it may hold NaN.
  void list_terms(double whole_weight) {
    terms_.clear();
    for (std::size_t member = 0; member < members_.size(); ++member) {
      const double weight = reducer_.node.slots()[member].share.weight;
      if (weight > 0) terms_.push_back({members_[member], fraction(weight, whole_weight)});
    }
  }

  // Averages this rank's slice of the members' gradients, and returns the norms of the whole.
  Norms sum_members(OperationId operation, double whole_weight, std::span<float* const> targets) {
    NodeExchange& node = reducer_.node;
    list_terms(whole_weight);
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

  Reduction reduce_between_domains(OperationId operation) {
    NodeExchange& node = reducer_.node;
    Reduction local = sum_shares();
    // Where there are few rails for this domain, all its ranks help before and after them.
    const bool helps = members_.size() >= 2 * reducer_.rails;
    const auto targets = std::span(members_).first(helps ? 1 : members_.size());
    if (helps) {
      const Norms norms = sum_members(operation, local.weight, targets);
      local.scatter += local.weight * (norms.terms - norms.result);
      terms_.assign(local.weight > 0 ? 1 : 0, {members_.front(), 1});
    } else {
      list_terms(local.weight);
    }
    const std::size_t index = reducer_.domain.index();
    if (index < rails_) {
      const Rail::Tally tally{.weight = local.weight,
                              .scatter = index == 0 ? local.scatter : 0,
                              .parts = local.parts,
                              .flags = local.flagged ? 1U : 0U,
                              .buffer_id = id_};
      node.own().outcome =
          reducer_.rail->average({operation, plan_, tally, terms_, targets, factors_});
    }
    node.meet(operation);
    Reduction result = node.slots().front().outcome;
    for (const NodeExchange::Slot& slot : node.slots().subspan(1, rails_ - 1)) {
      result.mean_sqr += slot.outcome.mean_sqr;
      result.scatter += slot.outcome.scatter;
    }
    if (helps) {
      for (float* member : std::span(members_).subspan(1))
        std::copy(members_.front() + begin_, members_.front() + end_, member + begin_);
      node.meet(operation);
    }
    return result;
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
  std::size_t rails_ = 0;
  TransferPlan plan_;    // of its rail's slice
  Mapping accumulator_;  // the weighted mean of the micro-batches set aside
  const float* factors_ = nullptr;
  Offering share_;
  std::vector<Term> terms_;
};

Reducer::Reducer(ControlPlane& plane, bool shared_memory, const Logger& log, Wire wire)
    : impl_(std::make_unique<Impl>(plane, shared_memory, log, wire)) {}

Reducer::~Reducer() = default;

std::unique_ptr<GradientBuffer> Reducer::allocate(std::size_t size) {
  return std::make_unique<Buffer>(*impl_, size);
}

}  // namespace limber
