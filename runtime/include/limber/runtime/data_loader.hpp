#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "limber/runtime/dataset.hpp"
#include "limber/runtime/job.hpp"
#include "limber/runtime/loader_options.hpp"
#include "limber/runtime/loop.hpp"
#include "limber/runtime/step.hpp"

namespace limber {
namespace detail {

class TrainingLoop : public Loop {
 public:
  static std::unique_ptr<TrainingLoop> create(Job& job, const std::string& name,
                                              const AnyDataset& dataset,
                                              const LoaderOptions& options);

  virtual StepEngine& engine() = 0;
  [[nodiscard]] virtual const Fetched& fetched() const = 0;
  [[nodiscard]] virtual std::int64_t size() const = 0;
  [[nodiscard]] virtual std::int64_t batch_size() const = 0;
};

}  // namespace detail

template <Dataset T>
class DataLoader;

/// A Step with its data.
template <Dataset T>
class DataStep : public Step {
 public:
  /// What the dataset's fetch returned.
  [[nodiscard]] auto& batch() const { return detail::BatchSlotOf<T>::batch_in(*fetched_->slot); }
  [[nodiscard]] std::span<const std::int64_t> indices() const { return fetched_->request.indices; }

 private:
  friend class DataLoader<T>;
  explicit DataStep(detail::TrainingLoop& loop) : Step(loop.engine()), fetched_(&loop.fetched()) {}

  const detail::Fetched* fetched_;
};

/// Yields this rank's micro-batches of one pass over a dataset. Every sample counts once a pass,
/// over any sequence of stops and replica counts.
template <Dataset T>
class DataLoader {
 public:
  /// Collective. The name identifies the loader in checkpoints. The dataset must outlive it.
  DataLoader(Job& job, const std::string& name, T& dataset, const LoaderOptions& options)
      : loop_(detail::TrainingLoop::create(job, name, detail::AnyDataset(dataset), options)),
        step_(*loop_) {}

  detail::LoopIterator<DataStep<T>> begin() { return {*loop_, step_}; }
  std::default_sentinel_t end() { return {}; }

  /// The samples in the dataset; with size_may_grow, as the ranks have last agreed.
  [[nodiscard]] std::int64_t size() const { return loop_->size(); }
  /// The global batch size now in use.
  [[nodiscard]] std::int64_t batch_size() const { return loop_->batch_size(); }

 private:
  std::unique_ptr<detail::TrainingLoop> loop_;
  DataStep<T> step_;
};

}  // namespace limber
