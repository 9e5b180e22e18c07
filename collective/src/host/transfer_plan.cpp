#include "transfer_plan.hpp"

#include <algorithm>

namespace limber {
namespace {

// Below this, a message costs more than its bytes.
constexpr std::size_t kMinBlockFloats = 4096;
constexpr std::size_t kCacheLineFloats = 16;
// Parts run this many rounds ahead of means, so that links stay busy.
constexpr std::size_t kLeadRounds = 2;

std::size_t divided_up(std::size_t value, std::size_t divisor) {
  return (value + divisor - 1) / divisor;
}

std::vector<TransferPlan::Block> cut(std::size_t begin, std::size_t end, std::size_t owners,
                                     std::size_t max_block) {
  const std::size_t size = end - begin;
  const std::size_t lines = divided_up(size, kCacheLineFloats);
  const std::size_t least = divided_up(lines, max_block / kCacheLineFloats);
  const std::size_t count = size < owners * kMinBlockFloats
                                ? std::max({std::size_t{1}, size / kMinBlockFloats, least})
                                : owners * divided_up(least, owners);
  const auto start_of = [&](std::size_t block) {
    return std::min(size, lines * block / count * kCacheLineFloats);
  };
  std::vector<TransferPlan::Block> blocks(count);
  for (std::size_t block = 0; block < count; ++block)
    blocks[block] = {begin + start_of(block), start_of(block + 1) - start_of(block)};
  return blocks;
}

}  // namespace

TransferPlan::TransferPlan(int node, int nodes, std::size_t begin, std::size_t end,
                           std::size_t max_block)
    : blocks(cut(begin, end, nodes == 2 ? 1 : nodes, max_block)) {
  if (nodes == 2) {
    for (std::size_t block = 0; block < blocks.size(); ++block) {
      sends.push_back({.peer = 1 - node, .block = block});
      receives.push_back({.peer = 1 - node, .block = block, .after = sends.size()});
    }
    return;
  }
  std::vector<std::size_t> received_by_round;
  // Each node starts with its neighbour, so that none is sent to by all at once.
  const auto add_round = [&](std::size_t round, bool is_mean) {
    for (int distance = 1; distance < nodes; ++distance) {
      const int to = (node + distance) % nodes;
      const int from = (node + nodes - distance) % nodes;
      const std::size_t sent = round * nodes + (is_mean ? node : to);
      const std::size_t received = round * nodes + (is_mean ? from : node);
      if (sent < blocks.size())
        sends.push_back({to, sent, is_mean, is_mean ? received_by_round[round] : 0});
      if (received < blocks.size()) receives.push_back({from, received, is_mean});
    }
  };
  const std::size_t rounds = divided_up(blocks.size(), nodes);
  for (std::size_t round = 0; round < rounds + kLeadRounds; ++round) {
    add_round(round, /*is_mean=*/false);
    received_by_round.push_back(receives.size());
    if (round >= kLeadRounds) add_round(round - kLeadRounds, /*is_mean=*/true);
  }
}

}  // namespace limber
