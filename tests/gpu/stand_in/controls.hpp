#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace limber::test {

/// What a test may set and see of the stand-in for CUDA and NCCL in its own process. Errors are the
/// libraries' codes, and 0 is none.
struct StandIn {
  int devices = 8;
  int driver_version = 99000;
  std::size_t largest_allocation = SIZE_MAX;

  std::atomic<int> query_error = 0;  ///< Halts the device, and answers every query.
  std::atomic<int> async_error = 0;  ///< The communicator's state.
  std::atomic<int> state_error = 0;  ///< From the call that reads that state.
  std::atomic<int> call_error = 0;   ///< From ncclAllReduce, leaving the state as it is.
  std::atomic<bool> stuck_in_progress = false;
  /// From the next sum of gradients on, sums end at once, with stale values and no error.
  std::atomic<bool> peer_aborts = false;
  std::atomic<bool> stalled = false;        ///< No stream makes progress.
  std::atomic<bool> abort_blocks = false;   ///< ncclCommAbort ends the kernels, but never returns.
  std::atomic<bool> eager_kernels = false;  ///< They run as early as their stream allows.

  std::atomic<int> queries = 0;
  std::atomic<int> stream_waits = 0;  ///< Runs of queries that ended with a stream done.
  std::atomic<int> kernels = 0;
  std::atomic<int> sums = 0;
  std::atomic<int> rnn_state_resets = 0;  ///< Seedings after which cuDNN would rebuild its state.
  std::atomic<int> in_progress_answers = 0;
  std::atomic<int> aborts = 0;
  std::atomic<int> finalizes = 0;
  std::atomic<int> destroys = 0;
  std::atomic<int> live_handles = 0;  ///< Memory, streams, events, modules and contexts.
  std::atomic<int> selected_device = -1;
};

}  // namespace limber::test

extern "C" limber::test::StandIn* limber_stand_in();
