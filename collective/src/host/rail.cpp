#include "rail.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "control/stall_detector.hpp"
#include "portable_math.hpp"

namespace limber {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

std::span<float> place_of(const Rail::Task& task, std::size_t block) {
  const auto [begin, size] = task.plan.blocks[block];
  return {task.targets.front() + begin, size};
}

const float* factors_of(const Rail::Task& task, std::size_t block) {
  return task.factors == nullptr ? nullptr : task.factors + task.plan.blocks[block].begin;
}

void deliver(const Rail::Task& task, std::size_t block) {
  for (float* target : task.targets.subspan(1))
    std::ranges::copy(place_of(task, block), target + task.plan.blocks[block].begin);
}

}  // namespace

Rail::Rail(ControlPlane& plane, const std::vector<int>& members, Wire wire)
    : plane_(plane),
      index_(static_cast<int>(std::ranges::find(members, plane.rank()) - members.begin())),
      nodes_(static_cast<int>(members.size())),
      wire_(wire),
      longest_message_(std::min(sizeof(Message), RailLinks::longest_message(plane))),
      links_(plane, members) {}

TransferPlan Rail::plan(std::size_t begin, std::size_t end) const {
  return {index_, nodes_, begin, end, (longest_message_ - sizeof(Tally)) / sizeof(float)};
}

Reduction Rail::average(const Task& task) {
  const TransferPlan& plan = task.plan;
  progress_.assign(plan.blocks.size(), {});
  std::size_t sent = 0;
  std::size_t received = 0;
  while (sent < plan.sends.size() || received < plan.receives.size()) {
    std::optional<RailLinks::Expected> incoming;
    std::optional<int> outgoing;
    if (received < plan.receives.size() && plan.receives[received].after <= sent)
      incoming = {plan.receives[received].peer, message_bytes(task, plan.receives[received].block)};
    if (sent < plan.sends.size() && plan.sends[sent].after <= received)
      outgoing = plan.sends[sent].peer;
    if (links_.await(task.operation, task.tally.buffer_id, incoming, outgoing)) {
      receive(task, plan.receives[received++]);
    } else {
      send(task, plan.sends[sent++]);
    }
  }
  const Tally& all = progress_.front().tally;
  Reduction result{.weight = all.weight, .parts = all.parts, .flagged = all.flags != 0};
  for (const Progress& block : progress_) {
    result.mean_sqr += block.tally.mean_sqr;
    result.scatter += block.tally.scatter;
  }
  return result;
}

std::size_t Rail::message_bytes(const Task& task, std::size_t block) const {
  const std::size_t width = wire_ == Wire::kFloat32 ? sizeof(float) : sizeof(std::uint16_t);
  return sizeof(Tally) + width * task.plan.blocks[block].size;
}

void Rail::send(const Task& task, const TransferPlan::Transfer& transfer) {
  if (!transfer.is_mean) sum_domain(task, transfer.block);
  const std::span<float> place = place_of(task, transfer.block);
  const std::size_t bytes = message_bytes(task, transfer.block);
  outbox_.tally = progress_[transfer.block].tally;
  const auto outbox = std::as_writable_bytes(std::span(&outbox_, 1));
  if (wire_ == Wire::kBfloat16) {
    pack_bfloat16(place, outbox_.payload.data());
    // Both nodes must average the same two parts.
    if (nodes_ == 2) unpack_bfloat16(outbox_.payload.data(), place);
    links_.send(transfer.peer, outbox.first(bytes));
  } else if (transfer.block == 0) {
    std::ranges::copy(place, outbox_.payload.begin());
    links_.send(transfer.peer, outbox.first(bytes));
  } else {
    // To save a copy, the tally borrows the end of the block before.
    const std::span message(reinterpret_cast<std::byte*>(place.data()) - sizeof(Tally), bytes);
    const auto swap = [&] { std::ranges::swap_ranges(outbox.first(sizeof(Tally)), message); };
    swap();
    links_.send(transfer.peer, message);
    swap();
  }
}

void Rail::receive(const Task& task, const TransferPlan::Transfer& transfer) {
  links_.receive(
      transfer.peer,
      std::as_writable_bytes(std::span(&inbox_, 1)).first(message_bytes(task, transfer.block)));
  if (inbox_.tally.buffer_id != task.tally.buffer_id) {
    plane_.fail(mismatch(plane_.rank(), reduction_tag(task.tally.buffer_id),
                         links_.rank_of(transfer.peer), reduction_tag(inbox_.tally.buffer_id)));
    plane_.raise();
  }
  const std::span<float> place = place_of(task, transfer.block);
  const float* values = inbox_.payload.data();
  if (wire_ == Wire::kBfloat16) {
    unpack_bfloat16(values, {unpacked_.data(), place.size()});
    values = unpacked_.data();
  }
  if (transfer.is_mean) {
    std::copy_n(values, place.size(), place.begin());
    progress_[transfer.block].tally = inbox_.tally;
    deliver(task, transfer.block);
  } else {
    add_part(task, transfer.block, values);
  }
}

void Rail::sum_domain(const Task& task, std::size_t block) {
  Progress& progress = progress_[block] = {.tally = task.tally, .nodes = 1};
  if (block > 0) progress.tally.scatter = 0;
  const std::span<float> place = place_of(task, block);
  terms_.clear();
  for (const Term& term : task.terms)
    terms_.push_back({term.values + task.plan.blocks[block].begin, term.coefficient});
  if (terms_.empty() || (terms_.size() == 1 && terms_.front().values == place.data())) return;
  const Norms norms =
      weighted_sum(terms_, std::array{place.data()}, 0, place.size(), factors_of(task, block));
  progress.tally.scatter += task.tally.weight * (norms.terms - norms.result);
}

// A part of weight 0 is skipped rather than multiplied, since it may hold NaN.
void Rail::add_part(const Task& task, std::size_t block, const float* values) {
  Progress& progress = progress_[block];
  if (progress.nodes == 0) sum_domain(task, block);
  const std::span<float> place = place_of(task, block);
  const Tally& part = inbox_.tally;
  Tally& tally = progress.tally;
  const double weight = tally.weight + part.weight;
  tally.scatter += part.scatter;
  tally.mean_sqr = kUnknown;
  if (tally.weight > 0 && part.weight > 0) {
    const BlendNorms norms =
        blend(place, static_cast<float>(tally.weight / weight), values,
              static_cast<float>(part.weight / weight), factors_of(task, block));
    tally.scatter += tally.weight * part.weight / weight * norms.distance;
    tally.mean_sqr = norms.result;
  } else if (part.weight > 0) {
    std::copy_n(values, place.size(), place.begin());
  }
  tally.weight = weight;
  tally.parts += part.parts;
  tally.flags |= part.flags;
  if (++progress.nodes < nodes_) return;

  if (weight <= 0) std::ranges::fill(place, 0.0F);
  if (wire_ == Wire::kBfloat16 && nodes_ > 2) {  // the owner keeps what the others will get
    pack_bfloat16(place, unpacked_.data());
    unpack_bfloat16(unpacked_.data(), place);
  }
  if (!std::isfinite(tally.mean_sqr)) tally.mean_sqr = exact_norm(place, factors_of(task, block));
  deliver(task, block);
}

}  // namespace limber
