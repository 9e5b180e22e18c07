#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "limber/collective/internal/reducer.hpp"

namespace limber {

/// Runs reductions one after another, in the order given. It starts with the first.
class ReductionThread {
 public:
  std::future<Reduction> post(std::packaged_task<Reduction()> task);

 private:
  void serve(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::packaged_task<Reduction()>> tasks_;
  std::jthread thread_;
};

/// A host buffer whose reduction can be started on a thread; reduce() then collects the result.
/// Until it has, the training thread must start no collective of its own.
class EarlyBuffer final : public GradientBuffer {
 public:
  EarlyBuffer(ControlPlane& plane, std::unique_ptr<GradientBuffer> buffer)
      : plane_(plane), buffer_(std::move(buffer)) {}

  void start(ReductionThread& thread, double weight, bool flag);
  /// Waits for a reduction that was started, and drops its result.
  void abandon() noexcept;

  std::span<float> values() override { return buffer_->values(); }
  [[nodiscard]] std::size_t bytes() const override { return buffer_->bytes(); }
  void zero() override { buffer_->zero(); }
  void accumulate(double weight) override { buffer_->accumulate(weight); }
  void discard_accumulated() override { buffer_->discard_accumulated(); }
  void weigh_norms(std::span<const float> factors) override { buffer_->weigh_norms(factors); }
  Reduction reduce(double weight, bool flag) override;

 private:
  ControlPlane& plane_;
  std::unique_ptr<GradientBuffer> buffer_;
  std::future<Reduction> started_;
};

/// Whether a ReductionThread would find a network to wait for or a core to run on, when each rank
/// computes on `threads` threads. Otherwise it only takes turns with the backward pass.
bool reduction_thread_pays(const ControlPlane& plane, int threads);

}  // namespace limber
