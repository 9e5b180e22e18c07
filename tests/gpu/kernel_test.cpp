// The kernel's own source, with a thread of the host for each thread of a block.

#include <gtest/gtest.h>

#include <barrier>
#include <thread>
#include <vector>

#include "cuda/pass.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,bugprone-suspicious-include)
namespace {

struct Index {
  unsigned x = 0;
};
thread_local Index threadIdx;
thread_local Index blockIdx;
thread_local std::barrier<>* block_barrier = nullptr;

}  // namespace

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() block_barrier->arrive_and_wait()
#include "cuda/kernel.cu"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,bugprone-suspicious-include)

namespace limber::cuda {
namespace {

void run_block(const Pass& pass, unsigned block) {
  std::barrier<> barrier(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      threadIdx.x = thread;
      blockIdx.x = block;
      block_barrier = &barrier;
      limber_weighted_sum(pass);
    });
  }
}

TEST(Kernel, SumsTheSquaresOfEachBlocksThreads) {
  constexpr unsigned kBlocks = 2;
  constexpr unsigned kGroups = kBlocks * kThreads + 3;
  std::vector<Packet<float>> gradient(kGroups);
  std::vector<double> squares(kBlocks);
  for (unsigned group = 0; group < kGroups; ++group) {
    gradient[group].at[group % kGroup] = static_cast<float>(group + 1);
    squares[group / kThreads % kBlocks] += (group + 1) * (group + 1);
  }
  Share share;
  std::vector<double> weighted_squares(kBlocks);
  std::vector<double> mean_squares(kBlocks);
  const Pass pass{.kind = Pass::Kind::kContribute,
                  .blocks = kBlocks,
                  .groups = kGroups,
                  .gradient = gradient.data(),
                  .row = {&share, weighted_squares.data(), mean_squares.data()},
                  .weight = 3,
                  .coefficient = 2};
  for (unsigned block = 0; block < kBlocks; ++block) {
    run_block(pass, block);
    EXPECT_EQ(weighted_squares[block], 3 * squares[block]);
    EXPECT_EQ(mean_squares[block], 4 * squares[block]);
  }
}

}  // namespace
}  // namespace limber::cuda
