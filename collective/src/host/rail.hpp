#pragma once

#include <array>
#include <span>
#include <vector>

#include "limber/collective/internal/reducer.hpp"
#include "rail_links.hpp"
#include "transfer_plan.hpp"
#include "weighted_sum.hpp"

namespace limber {

/// One rank of each memory domain, which together average one slice of every gradient.
///
/// It goes block by block: a domain's sum of the next block is taken while the last one travels,
/// and a mean reaches the domain's ranks while it is still in the cache.
class Rail {
 public:
  /// What travels with a block: a Reduction of the micro-batches that it is the mean of.
  struct alignas(64) Tally {
    double weight = 0;
    double scatter = 0;
    double mean_sqr = 0;  ///< Once all parts are in.
    std::int32_t parts = 0;
    std::uint32_t flags = 0;
    std::uint32_t buffer_id = 0;
  };

  struct Task {
    OperationId operation;
    const TransferPlan& plan;
    /// The domain's. Its `scatter` is what the terms do not show.
    Tally tally;
    /// Their sum is the domain's mean.
    std::span<const Term> terms;
    /// They all get the mean. The first is also worked in.
    std::span<float* const> targets;
    const float* factors = nullptr;
  };

  /// Collective over the whole group. A rank that is on no rail passes no members.
  Rail(ControlPlane& plane, const std::vector<int>& members, Wire wire);

  [[nodiscard]] TransferPlan plan(std::size_t begin, std::size_t end) const;

  /// Every member gets the same bits. The norms are those of the plan's range.
  Reduction average(const Task& task);

 private:
  struct Message {
    Tally tally;
    std::array<float, TransferPlan::kMaxBlockFloats> payload;
  };
  struct Progress {
    Tally tally;
    int nodes = 0;  // whose parts are in
  };

  void send(const Task& task, const TransferPlan::Transfer& transfer);
  void receive(const Task& task, const TransferPlan::Transfer& transfer);
  void sum_domain(const Task& task, std::size_t block);
  void add_part(const Task& task, std::size_t block, const float* values);
  [[nodiscard]] std::size_t message_bytes(const Task& task, std::size_t block) const;

  ControlPlane& plane_;
  int index_;
  int nodes_;
  Wire wire_;
  std::size_t longest_message_;
  Message outbox_{}, inbox_{};
  alignas(64) std::array<float, TransferPlan::kMaxBlockFloats> unpacked_{};
  std::vector<Progress> progress_;  // by block
  std::vector<Term> terms_;
  RailLinks links_;
};

}  // namespace limber
