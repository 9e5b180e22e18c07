#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "limber/runtime/dataset.hpp"
#include "limber/runtime/job.hpp"
#include "limber/runtime/loader_options.hpp"
#include "limber/runtime/loop.hpp"

namespace limber {
namespace detail {

class EvaluationLoop : public Loop {
 public:
  static std::unique_ptr<EvaluationLoop> create(Job& job, const std::string& name,
                                                const AnyDataset& dataset,
                                                const EvalOptions& options);

  [[nodiscard]] virtual const Fetched& fetched() const = 0;
  [[nodiscard]] virtual std::int64_t size() const = 0;
  virtual void add(std::string_view name, double value) = 0;
  [[nodiscard]] virtual double total(std::string_view name) const = 0;
};

}  // namespace detail

template <Dataset T>
class EvalLoader;

/// One batch of an evaluation. Valid until its loop advances.
template <Dataset T>
class EvalStep {
 public:
  EvalStep(const EvalStep&) = delete;
  EvalStep& operator=(const EvalStep&) = delete;

  /// What the dataset's fetch returned.
  [[nodiscard]] auto& batch() const {
    return detail::BatchSlotOf<T>::batch_in(*loop_->fetched().slot);
  }
  [[nodiscard]] std::span<const std::int64_t> indices() const {
    return loop_->fetched().request.indices;
  }
  [[nodiscard]] std::int64_t size() const { return std::ssize(indices()); }

  /// Adds to a total, which is kept in double precision.
  template <class Number>
    requires std::is_arithmetic_v<Number>
  void add(std::string_view name, Number value) {
    loop_->add(name, static_cast<double>(value));
  }

 private:
  friend class EvalLoader<T>;
  explicit EvalStep(detail::EvaluationLoop& loop) : loop_(&loop) {}

  detail::EvaluationLoop* loop_;
};

/// Yields this rank's share of a dataset, in order and without padding, so ranks may get different
/// numbers of batches: call no collective inside the loop. After a stop it runs again in full.
template <Dataset T>
class EvalLoader {
 public:
  /// Collective. The dataset must outlive the loader.
  EvalLoader(Job& job, const std::string& name, T& dataset, const EvalOptions& options)
      : loop_(detail::EvaluationLoop::create(job, name, detail::AnyDataset(dataset), options)),
        step_(*loop_) {}

  detail::LoopIterator<EvalStep<T>> begin() { return {*loop_, step_}; }
  std::default_sentinel_t end() { return {}; }

  /// The samples in the dataset.
  [[nodiscard]] std::int64_t size() const { return loop_->size(); }
  /// The sum of what all ranks added under `name` in the last loop, which must have run to its end.
  [[nodiscard]] double total(std::string_view name) const { return loop_->total(name); }

 private:
  std::unique_ptr<detail::EvaluationLoop> loop_;
  EvalStep<T> step_;
};

}  // namespace limber
