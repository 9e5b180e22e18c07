#pragma once

#include <memory>
#include <vector>

#include "communicator.hpp"
#include "context.hpp"
#include "limber/collective/internal/gpu.hpp"
#include "tally.hpp"

namespace limber::cuda {

/// The data plane for device memory. All reductions run on its own stream, in the order in which
/// they were queued. The trainer's stream never waits for one that will be used: the host does, so
/// after a failure the trainer's stream is free to copy the state out.
///
/// The buffers queued so far make a round, which the first reduce() of any of them ends for all.
class DeviceReducer final : public GpuReducer {
 public:
  /// Collective. A single replica does not load NCCL.
  DeviceReducer(ControlPlane& plane, const Context& context);

  /// The buffer starts zeroed, and must not outlive the reducer.
  std::unique_ptr<GradientBuffer> allocate(const DeviceLayout& layout) override;

 private:
  class Buffer;

  /// Not after a failure, which may have left a call of NCCL in progress on the stream.
  [[nodiscard]] bool takes_work() const { return !communicator_ || !plane_.failed(); }
  void finish_round();
  void drop_round();
  /// Waits for all that is queued. False if the group has failed instead.
  [[nodiscard]] bool drain();
  /// Waits until the stream uses no memory, whether or not the group has failed.
  void settle();

  ControlPlane& plane_;
  const Context& context_;
  Stream stream_;
  Tally tally_;
  std::unique_ptr<Communicator> communicator_;
  std::vector<Buffer*> round_;
  bool busy_ = false;  // the stream has had work since it was last drained
  std::uint32_t buffers_made_ = 0;
  std::uint32_t reductions_queued_ = 0;
};

}  // namespace limber::cuda
