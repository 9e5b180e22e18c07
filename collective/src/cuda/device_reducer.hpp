#pragma once

#include <memory>

#include "communicator.hpp"
#include "context.hpp"
#include "limber/collective/internal/gpu.hpp"

namespace limber::cuda {

/// The data plane for device memory. All reductions run on its own stream, in the order in which
/// they were queued. The trainer's stream never waits for one that will be used: the host does, so
/// after a failure the trainer's stream is free to copy the state out.
class DeviceReducer {
 public:
  /// Collective. A single replica does not load NCCL.
  DeviceReducer(ControlPlane& plane, const Context& context);

  /// The buffer starts zeroed, and must not outlive the reducer.
  std::unique_ptr<GradientBuffer> allocate(const DeviceLayout& layout);

 private:
  class Buffer;

  /// Waits for all that is queued. False if the group has failed instead.
  [[nodiscard]] bool drain();

  ControlPlane& plane_;
  const Context& context_;
  Stream stream_;
  std::unique_ptr<Communicator> communicator_;
  std::uint32_t buffers_made_ = 0;
  std::uint32_t reductions_queued_ = 0;
};

}  // namespace limber::cuda
