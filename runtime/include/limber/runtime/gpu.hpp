#pragma once

#include <cstddef>
#include <iosfwd>
#include <span>

namespace limber {

class Gpu;
class Job;

/// Makes this rank's GPU the calling thread's current CUDA device, and returns its index. That is
/// the local rank, or 0 if the process sees only one GPU. Call it before building the model.
/// Throws a UsageError if the machine or the build has no GPU.
int select_gpu(Job& job);

/// Memory on this rank's GPU, as a state for `job.track`. It is copied through pinned memory, after
/// the work queued on `stream` (a cudaStream_t), and save and load return once the copy has ended.
/// Several may share one std::ostream. It owns nothing, and is cheap to make.
class DeviceMemory {
 public:
  DeviceMemory(Job& job, void* data, std::size_t bytes, void* stream = nullptr);

  void save(std::ostream& out) const;
  void load(std::istream& in);

 private:
  Gpu* gpu_;
  std::span<std::byte> memory_;
  void* stream_;
};

}  // namespace limber
