#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "context.hpp"
#include "limber/collective/internal/control_plane.hpp"

struct ncclComm;

namespace limber::cuda {

struct NcclApi;

/// An array on the device that is summed over the ranks in place.
struct Summand {
  enum class Type : std::uint8_t { kBfloat16, kFloat, kDouble };

  void* data = nullptr;
  std::size_t count = 0;
  Type type = Type::kFloat;
};

/// A non-blocking NCCL communicator that lives and dies with the group. A lost peer stalls NCCL's
/// kernels for good, and with them any cudaFree or cudaDeviceSynchronize of the trainer's, so a
/// thread watches for the group's failure and for NCCL's own errors, wherever the trainer is.
///
/// False from a method means that the group has failed and the abort has begun. The caller raises
/// the failure, since only it knows whether it is on the training thread.
class Communicator {
 public:
  Communicator(ControlPlane& plane, const Context& context);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// Collective, on the training thread.
  [[nodiscard]] bool connect();
  /// Collective. Returns once the sum is in the stream, so that more work may follow it.
  [[nodiscard]] bool queue_sum(const Summand& summand, CUstream stream);
  /// Waits for all that is queued on `stream`.
  [[nodiscard]] bool wait_for(CUstream stream);

 private:
  bool await(const std::function<bool()>& condition);
  void finalize();
  void watch();

  // These need the mutex.
  int poll();
  void report(int result);
  void begin_abort();

  ControlPlane& plane_;
  const Context& context_;
  std::unique_ptr<const NcclApi> api_;
  OperationId operation_;

  std::mutex mutex_;  // an abort is only safe while no other thread is inside NCCL
  ncclComm* handle_ = nullptr;
  std::string_view activity_;
  std::thread aborter_;
  std::future<void> aborted_;
  bool closing_ = false;
  std::condition_variable closed_;
  std::thread watchdog_;
};

}  // namespace limber::cuda
