#include "engine/batch_fetcher.hpp"

#include <pthread.h>

#include <algorithm>

#include "limber/base/internal/time.hpp"

namespace limber {

BatchFetcher::BatchFetcher(const detail::AnyDataset& dataset, int threads,
                           detail::TraceSwitch& tracer)
    : tracer_(tracer), entries_(1 + 3 * threads) {  // the lookahead, and a stale fetch a thread
  for (Entry& entry : entries_) entry.slot = dataset.make_slot();
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
}

void BatchFetcher::follow(const SampleOrders& orders) {
  end_pass();
  for (Entry& entry : entries_) entry.reader = OrderReader(orders);
}

void BatchFetcher::fill(Entry& entry) const {
  const TraceScope scope(tracer_, "fetch");
  entry.indices.resize(entry.ticket.size);
  entry.seeds.resize(entry.ticket.size);
  entry.reader.read(entry.ticket.offset, entry.indices, entry.seeds);
  entry.slot->fill({entry.indices, entry.seeds});
}

void BatchFetcher::take(std::span<const Ticket> tickets) {
  Entry* current = entries_.data();
  if (threads_.empty()) {
    current->ticket = tickets.front();
    fill(*current);
  } else {
    std::unique_lock lock(mutex_);
    drop_all_but(tickets);
    for (const Ticket& ticket : tickets) {
      if (entry_for(ticket) != nullptr) continue;
      Entry& free = *std::ranges::find(entries_, State::kFree, &Entry::state);
      free.ticket = ticket;
      free.state = State::kQueued;
      queued_.notify_one();
    }
    current = entry_for(tickets.front());
    filled_.wait(lock, [current] { return current->state == State::kReady; });
    if (current->error) std::rethrow_exception(current->error);
    prefetch_seconds_ = current->seconds / static_cast<double>(threads_.size());
  }
  fetched_ = {current->slot.get(), {current->indices, current->seeds}};
}

void BatchFetcher::end_pass() {
  std::unique_lock lock(mutex_);
  drop_all_but({});
  filled_.wait(lock,
               [this] { return std::ranges::count(entries_, State::kStale, &Entry::state) == 0; });
}

BatchFetcher::Entry* BatchFetcher::entry_for(const Ticket& ticket) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.state != State::kFree && entry.state != State::kStale && entry.ticket == ticket;
  });
  return found == entries_.end() ? nullptr : &*found;
}

void BatchFetcher::drop_all_but(std::span<const Ticket> tickets) {
  for (Entry& entry : entries_) {
    if (entry.state == State::kStale || std::ranges::count(tickets, entry.ticket) > 0) continue;
    entry.state = entry.state == State::kFetching ? State::kStale : State::kFree;
  }
}

void BatchFetcher::serve(const std::stop_token& stop) {
  pthread_setname_np(pthread_self(), "limber prefetch");
  const auto most_urgent = [this]() -> Entry& {
    return *std::ranges::min_element(entries_, {}, [](const Entry& entry) {
      return std::pair(entry.state != State::kQueued, entry.ticket.turn);
    });
  };
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [&] { return most_urgent().state == State::kQueued; }) &&
         !stop.stop_requested()) {
    Entry& entry = most_urgent();
    entry.state = State::kFetching;
    lock.unlock();
    const Clock::time_point began = Clock::now();
    std::exception_ptr error;
    try {
      fill(entry);
    } catch (...) {
      error = std::current_exception();
    }
    entry.seconds = seconds_since(began);
    lock.lock();
    entry.error = std::move(error);
    entry.state = entry.state == State::kStale ? State::kFree : State::kReady;
    filled_.notify_one();
  }
}

}  // namespace limber
