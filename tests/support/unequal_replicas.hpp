#pragma once

#include <chrono>
#include <limber/limber.hpp>
#include <thread>
#include <utility>

namespace limber::test {

/// Makes one rank ten times slower than the others, and sees when its share has followed.
struct UnequalReplicas {
  /// What a number of samples costs this rank.
  [[nodiscard]] std::chrono::microseconds time_for(const Job& job, std::int64_t count) const {
    return std::chrono::microseconds(count * (job.rank() == slow_rank ? 500 : 50));
  }

  /// One of these for each micro-batch.
  void count(const Step& step) { samples += step.size(); }
  void work(const Job& job, const Step& step) {
    count(step);
    std::this_thread::sleep_for(time_for(job, step.size()));
  }

  /// Collective; once a step. Whether the slow rank had at most half an even share.
  bool balanced(Job& job, const Step& step) {
    const std::int64_t own = std::exchange(samples, 0);
    const std::int64_t least = job.group().allreduce(job.rank() == slow_rank ? own : 0);
    return 2 * least * job.replicas() <= step.batch_size();
  }

  int slow_rank = 1;
  std::int64_t samples = 0;
};

}  // namespace limber::test
