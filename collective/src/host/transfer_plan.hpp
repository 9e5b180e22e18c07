#pragma once

#include <cstddef>
#include <vector>

namespace limber {

/// The messages by which one of several nodes gets the mean of a range of their gradients.
///
/// Two nodes swap their parts of every block, and both average them. With more, each block has an
/// owner, which averages the parts and sends the mean to all. Either way a node sends 2(N−1)/N
/// times the range, and a small range makes few blocks.
struct TransferPlan {
  /// A block and its header stay in a core's cache, and fit in two of TCP's largest packets.
  static constexpr std::size_t kMaxBlockFloats = 31 * 1024;

  struct Block {
    std::size_t begin = 0;
    std::size_t size = 0;
  };
  struct Transfer {
    int peer = 0;
    std::size_t block = 0;
    bool is_mean = false;  ///< Or else a node's part.
    /// How many of the other direction's transfers must come first.
    std::size_t after = 0;
  };

  TransferPlan() = default;
  TransferPlan(int node, int nodes, std::size_t begin, std::size_t end, std::size_t max_block);

  std::vector<Block> blocks;
  /// Each in its order. Taken so, no two nodes wait for each other, however little a link holds.
  std::vector<Transfer> sends, receives;
};

}  // namespace limber
