#pragma once

#include <cstddef>
#include <iosfwd>
#include <memory>
#include <span>

#include "limber/collective/internal/reducer.hpp"

namespace limber {

/// A point in a stream's work, with the time at which the device passed it.
class StreamMark {
 public:
  virtual ~StreamMark() = default;

  /// Moves the mark behind all that is queued on `stream`.
  virtual void place(void* stream) = 0;
  [[nodiscard]] virtual bool passed() const = 0;
  /// Both marks must have been passed.
  [[nodiscard]] virtual double seconds_after(const StreamMark& earlier) const = 0;
};

struct DeviceLayout {
  std::size_t size = 0;
  bool bfloat16 = false;
  void* stream = nullptr;  ///< On which the trainer writes and reads the buffer.
};

/// One group's data plane for device memory. Its buffers must not outlive it.
class GpuReducer {
 public:
  virtual ~GpuReducer() = default;

  /// Collective. The buffer starts zeroed.
  virtual std::unique_ptr<GradientBuffer> allocate(const DeviceLayout& layout) = 0;
};

/// This process's GPU, which may outlive a group. A stream is a cudaStream_t. What it hands out
/// must not outlive it.
class Gpu {
 public:
  virtual ~Gpu() = default;

  [[nodiscard]] virtual int index() const = 0;
  virtual void make_current() const = 0;

  /// Collective. Connects the ranks through NCCL.
  virtual std::unique_ptr<GpuReducer> connect(ControlPlane& plane) = 0;
  virtual std::unique_ptr<StreamMark> make_mark() = 0;

  /// Each copies through pinned memory, after the work queued on `stream`, and waits for the end.
  /// They still work once the group has failed.
  virtual void download(std::span<const std::byte> device, void* stream, std::ostream& out) = 0;
  virtual void upload(std::istream& in, std::span<std::byte> device, void* stream) = 0;
};

/// The node's GPU of that index, or the only one that this rank sees. Throws a UsageError if the
/// machine or the build has none.
std::unique_ptr<Gpu> open_gpu(ControlPlane& plane, int wanted);

}  // namespace limber
