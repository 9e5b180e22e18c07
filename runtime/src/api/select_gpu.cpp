#include "limber/runtime/gpu.hpp"

#include <cstdint>
#include <istream>
#include <ostream>

#include "engine/job_core.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/collective/internal/gpu.hpp"

namespace limber {

int select_gpu(Job& job) {
  const Gpu& gpu = core_of(job).gpu();
  gpu.make_current();
  return gpu.index();
}

DeviceMemory::DeviceMemory(Job& job, void* data, std::size_t bytes, void* stream)
    : gpu_(&core_of(job).gpu()), memory_(static_cast<std::byte*>(data), bytes), stream_(stream) {
  require(data != nullptr || bytes == 0, "DeviceMemory's data", "null", "point to its bytes");
}

void DeviceMemory::save(std::ostream& out) const {
  const std::uint64_t bytes = memory_.size();
  out.write(reinterpret_cast<const char*>(&bytes), sizeof(bytes));
  gpu_->download(memory_, stream_, out);
}

void DeviceMemory::load(std::istream& in) {
  std::uint64_t bytes = 0;
  if (!in.read(reinterpret_cast<char*>(&bytes), sizeof(bytes))) {
    throw Error("nothing is left for a DeviceMemory to load");
  }
  require(bytes == memory_.size(), "DeviceMemory's size", memory_.size(),
          fmt::format("equal the {} bytes that were saved", bytes));
  gpu_->upload(in, memory_, stream_);
}

}  // namespace limber
