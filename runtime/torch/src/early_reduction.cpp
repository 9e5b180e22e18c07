#include "early_reduction.hpp"

#include "limber/base/internal/cgroup.hpp"

namespace limber {

std::future<Reduction> ReductionThread::post(std::packaged_task<Reduction()> task) {
  if (!thread_.joinable()) {
    thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  }
  std::future<Reduction> result = task.get_future();
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  posted_.notify_one();
  return result;
}

void ReductionThread::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
    std::packaged_task<Reduction()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

void EarlyBuffer::start(ReductionThread& thread, double weight, bool flag) {
  started_ = thread.post(std::packaged_task<Reduction()>([this, weight, flag] {
    if (plane_.failed()) plane_.raise();  // an earlier bucket may have been left half way
    return buffer_->reduce(weight, flag);
  }));
}

void EarlyBuffer::abandon() noexcept {
  if (started_.valid()) std::exchange(started_, {}).wait();
}

Reduction EarlyBuffer::reduce(double weight, bool flag) {
  if (!started_.valid()) return buffer_->reduce(weight, flag);
  try {
    return started_.get();
  } catch (const GroupFailure&) {
    plane_.raise();  // on this thread it saves the job first
  }
}

bool reduction_thread_pays(const ControlPlane& plane, int threads) {
  if (plane.num_nodes() > 1) return true;
  return plane.size() > 1 && usable_cores() >= plane.size() * (threads + 1);
}

}  // namespace limber
