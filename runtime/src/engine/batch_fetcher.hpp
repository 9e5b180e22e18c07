#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "common/sample_orders.hpp"
#include "common/step_layout.hpp"
#include "limber/metrics/trace_scope.hpp"
#include "limber/runtime/dataset.hpp"

namespace limber {

/// Fetches ranges of a loader's orders from a dataset, on the caller's thread or ahead on others.
class BatchFetcher {
 public:
  struct Ticket {
    std::int64_t offset = 0;  ///< In the orders.
    std::int64_t size = 0;
    std::int64_t turn = 0;  ///< Tells apart two uses of one range, as padding makes.

    friend bool operator==(const Ticket&, const Ticket&) = default;
  };

  BatchFetcher(const detail::AnyDataset& dataset, int threads, detail::TraceSwitch& tracer);
  BatchFetcher(const BatchFetcher&) = delete;
  BatchFetcher& operator=(const BatchFetcher&) = delete;

  /// How many tickets take() can use.
  [[nodiscard]] std::size_t lookahead() const { return 1 + 2 * threads_.size(); }
  [[nodiscard]] const detail::Fetched& fetched() const { return fetched_; }
  /// The time that its fetch took, divided by the threads; nothing without any.
  [[nodiscard]] std::optional<double> prefetch_seconds() const { return prefetch_seconds_; }

  /// Drops all prefetches. Tickets refer to these orders from now on.
  void follow(const SampleOrders& orders);

  /// Makes the first ticket's batch the fetched one, or throws what its fetch threw, and prefetches
  /// the others. Earlier prefetches that are not among them are dropped, with their exceptions.
  void take(std::span<const Ticket> tickets);

  /// Drops all prefetches, and returns once no thread is using the dataset.
  void end_pass();

 private:
  enum class State { kFree, kQueued, kFetching, kStale, kReady };

  struct Entry {
    std::unique_ptr<detail::BatchSlot> slot;
    OrderReader reader;
    Ticket ticket;
    State state = State::kFree;
    std::vector<std::int64_t> indices;
    std::vector<std::uint64_t> seeds;
    std::exception_ptr error;
    double seconds = 0;  // of its fetch
  };

  void fill(Entry& entry) const;
  Entry* entry_for(const Ticket& ticket);
  void drop_all_but(std::span<const Ticket> tickets);
  void serve(const std::stop_token& stop);

  detail::TraceSwitch& tracer_;
  std::vector<Entry> entries_;
  detail::Fetched fetched_;
  std::optional<double> prefetch_seconds_;
  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::condition_variable filled_;
  std::vector<std::jthread> threads_;
};

}  // namespace limber
