#include "limber/collective/internal/gpu.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <istream>
#include <ostream>

#include "context.hpp"
#include "device_reducer.hpp"

namespace limber {
namespace cuda {
namespace {

constexpr std::size_t kStageBytes = std::size_t{4} << 20;

class EventMark final : public StreamMark {
 public:
  explicit EventMark(const Context& context)
      : context_(context), event_(context.make_event(/*timed=*/true)) {}

  void place(void* stream) override {
    context_.record(event_.get(), static_cast<CUstream>(stream));
  }

  [[nodiscard]] bool passed() const override { return context_.done(event_.get()); }

  [[nodiscard]] double seconds_after(const StreamMark& earlier) const override {
    return context_.seconds_between(static_cast<const EventMark&>(earlier).event_.get(),
                                    event_.get());
  }

 private:
  const Context& context_;
  Event event_;
};

// Pinned memory for one piece of a copy. With two, the device fills one while the host empties the
// other.
class Stage {
 public:
  explicit Stage(const Context& context)
      : context_(context),
        memory_(context.allocate_pinned(kStageBytes)),
        copied_(context.make_event()) {}

  void fetch(std::span<const std::byte> device, CUstream stream) {
    context_.copy_to_host(settled(), device.data(), device.size(), stream);
    context_.record(copied_.get(), stream);
  }

  void send(std::span<std::byte> device, CUstream stream) {
    context_.copy_to_device(device.data(), memory_.get(), device.size(), stream);
    context_.record(copied_.get(), stream);
  }

  /// The memory, once the last copy has ended.
  char* settled() {
    context_.wait_until([this] { return context_.done(copied_.get()); }, "a copy of the state");
    return static_cast<char*>(memory_.get());
  }

 private:
  const Context& context_;
  Memory memory_;
  Event copied_;
};

template <class Byte>
std::span<Byte> piece(std::span<Byte> whole, std::size_t number) {
  const std::size_t offset = std::min(number * kStageBytes, whole.size());
  return whole.subspan(offset, std::min(kStageBytes, whole.size() - offset));
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const DriverApi& api, int index, Seconds patience)
      : context_(std::make_shared<Context>(api, index, patience)),
        stages_{Stage(*context_), Stage(*context_)} {}

  [[nodiscard]] int index() const override { return context_->index(); }
  void make_current() const override { context_->make_current(); }

  std::unique_ptr<GpuReducer> connect(ControlPlane& plane) override {
    return std::make_unique<DeviceReducer>(plane, *context_);
  }

  std::unique_ptr<StreamMark> make_mark() override {
    return std::make_unique<EventMark>(*context_);
  }

  void download(std::span<const std::byte> device, void* stream, std::ostream& out) override {
    const auto fetch = [&](std::size_t number) {
      const auto part = piece(device, number);
      if (!part.empty()) stages_[number % 2].fetch(part, static_cast<CUstream>(stream));
    };
    fetch(0);
    for (std::size_t number = 0; !piece(device, number).empty(); ++number) {
      fetch(number + 1);
      out.write(stages_[number % 2].settled(), std::ssize(piece(device, number)));
    }
  }

  void upload(std::istream& in, std::span<std::byte> device, void* stream) override {
    for (std::size_t number = 0; !piece(device, number).empty(); ++number) {
      Stage& stage = stages_[number % 2];
      const auto part = piece(device, number);
      if (!in.read(stage.settled(), std::ssize(part))) {
        throw Error(fmt::format("only {} of a DeviceMemory's {} bytes are there to load",
                                number * kStageBytes + in.gcount(), device.size()));
      }
      stage.send(part, static_cast<CUstream>(stream));
    }
    for (Stage& stage : stages_) stage.settled();
  }

 private:
  std::shared_ptr<const Context> context_;
  std::array<Stage, 2> stages_;  // made now, since pinning may wait for a stalled reduction
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Gpu> open_gpu(ControlPlane& plane, int wanted) {
  const cuda::DriverApi api;
  const int count = api.device_count();
  // A launcher that gives each rank its own GPU shows it no other.
  const int index = count == 1 ? 0 : wanted;
  if (index >= count) {
    throw UsageError(fmt::format(
        "this node has {} replicas, but rank {} sees only {} GPUs; each replica needs its own",
        plane.neighbours().size(), plane.rank(), count));
  }
  return std::make_unique<cuda::CudaGpu>(api, index, plane.roster().timeouts.collective);
}

}  // namespace limber
