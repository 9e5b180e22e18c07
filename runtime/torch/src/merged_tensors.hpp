#pragma once

#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <ranges>
#include <vector>

#include "exchange.hpp"
#include "limber/torch.hpp"
#include "tensors.hpp"

namespace limber {

/// Keeps tensors that the forward pass changes equal on all ranks, by any Merge but the mean. Only
/// the elements that changed travel, in their own type, and every rank applies them in one order.
/// An evaluation counts as one micro-batch on each rank.
class MergedTensors final : public StepCompanion {
 public:
  MergedTensors(ControlPlane& plane, const std::vector<std::pair<at::Tensor, Merge>>& tensors)
      : plane_(plane) {
    for (const auto& [tensor, rule] : tensors) {
      entries_.push_back({tensor, rule, tensor.detach().clone()});
    }
  }

  void begin_micro_batch(StepView /*step*/) override {
    if (!std::exchange(in_step_, true)) begin();
  }

  void end_micro_batch(StepView step) override { take_changes(step.weight() > 0, step.is_last()); }

  void begin_evaluation() override {
    if (!in_step_ && plane_.size() > 1) begin();
  }

  void end_evaluation() override {
    if (in_step_ || plane_.size() == 1) return;
    take_changes(/*counts=*/true, /*last=*/true);
    exchange_changes();
    accept_step();
  }

  /// False if a change is not a number.
  bool reduce(StepView /*step*/) override {
    const PlainArithmetic plain;
    if (plane_.size() > 1) exchange_changes();
    return std::ranges::none_of(entries_, [](const Entry& entry) {
      return std::ranges::any_of(entry.changes, [](const Change& change) {
        return change.values.isnan().any().item<bool>();
      });
    });
  }

  void accept_step() override {
    const PlainArithmetic plain;
    for (const Entry& entry : entries_) entry.apply_changes();
    in_step_ = false;
  }

  void roll_back() override {
    if (!std::exchange(in_step_, false)) return;
    const PlainArithmetic plain;
    for (const Entry& entry : entries_) entry.tensor.copy_(entry.before);
  }

 private:
  struct Change {
    at::Tensor places;  // distinct, in the flattened tensor
    at::Tensor values;
  };

  struct Entry {
    at::Tensor tensor;
    Merge rule;
    at::Tensor before;  // the step
    std::vector<Change> changes{};

    // Whether a rank's micro-batch goes on from where its last one left the tensor.
    [[nodiscard]] bool in_turn() const {
      return rule == Merge::kFirstRank || rule == Merge::kAnyRank;
    }

    // Also undoes it.
    [[nodiscard]] Change take_change() const {
      at::Tensor places = tensor.ne(before).flatten().nonzero().flatten();
      // A NaN that stays is no change.
      const at::Tensor stayed =
          tensor.take(places).isnan().logical_and(before.take(places).isnan());
      places = places.masked_select(stayed.logical_not());
      Change change{places, tensor.take(places)};
      tensor.put_(places, before.take(places));
      return change;
    }

    void apply_changes() const {
      // Last to first, so that the lowest rank has the last word.
      for (const auto& [places, values] : std::views::reverse(changes)) {
        tensor.put_(places, merged(places, values).to(tensor.scalar_type()));
      }
    }

    [[nodiscard]] at::Tensor merged(const at::Tensor& places, const at::Tensor& values) const {
      if (in_turn()) return values;
      const at::Tensor so_far = tensor.take(places);
      if (rule == Merge::kMin) return at::minimum(so_far, values);
      if (rule == Merge::kMax) return at::maximum(so_far, values);
      return widen(so_far).add(widen(values).sub(widen(before.take(places))));
    }
  };

  void begin() {
    const PlainArithmetic plain;
    counted_ = false;
    for (Entry& entry : entries_) {
      entry.before.copy_(entry.tensor);
      entry.changes.clear();
    }
  }

  void take_changes(bool counts, bool last) {
    const PlainArithmetic plain;
    counted_ = counted_ || counts;
    for (Entry& entry : entries_) {
      const Change change = entry.take_change();
      if (counts) {
        if (entry.in_turn()) entry.changes.clear();
        entry.changes.push_back(change);
      }
      if (entry.in_turn() && !last) entry.apply_changes();
    }
  }

  // Replaces this rank's changes by those of all that count.
  void exchange_changes() {
    std::string own = detail::to_bytes(counted_);
    for (Entry& entry : entries_) {
      own += detail::to_bytes(entry.changes.size());
      for (const auto& [places, values] : std::exchange(entry.changes, {})) {
        pack(places, own);
        pack(values, own);
      }
    }
    bool first = true;
    for (const std::string& all : gather_from_ranks(plane_, "the merging of buffers", own)) {
      std::string_view bytes = all;
      if (!unpack<bool>(bytes)) continue;
      for (Entry& entry : entries_) {
        for (auto left = unpack<std::size_t>(bytes); left > 0; --left) {
          const at::Tensor places = unpack(at::kLong, bytes);
          const at::Tensor values = unpack(entry.tensor.scalar_type(), bytes);
          if (entry.rule == Merge::kFirstRank && !first) continue;
          entry.changes.push_back(
              {places.to(entry.tensor.device()), values.to(entry.tensor.device())});
        }
      }
      first = false;
    }
  }

  ControlPlane& plane_;
  std::vector<Entry> entries_;
  bool in_step_ = false;
  bool counted_ = false;  // a micro-batch of this rank has had some weight
};

}  // namespace limber
