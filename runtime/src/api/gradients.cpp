#include "limber/runtime/gradients.hpp"

#include "common/agreement.hpp"
#include "engine/job_core.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/collective/internal/gpu.hpp"
#include "telemetry/device_timer.hpp"

namespace limber {
namespace {

GradientsCore allocate(JobCore& core, std::size_t size, const GradientOptions& options) {
  if (options.device == Device::kHost) return {core.reducer.allocate(size), options, size};
  Gpu& gpu = gpu_of(core);
  if (!core.device_timer) core.device_timer = std::make_shared<DeviceTimer>(core);
  const bool bfloat16 = options.element == ElementType::kBfloat16;
  return {gpu.allocate({size, bfloat16, options.stream}), options, size};
}

}  // namespace

Gradients::Gradients(Job& job, std::size_t size, GradientOptions options) {
  constexpr std::size_t kMaxSize = std::size_t{1} << 40;
  JobCore& core = core_of(job);
  core.check_alive();
  require(size >= 1 && size <= kMaxSize, "the size of Gradients", size, "be from 1 to 2^40");
  const bool on_host = options.device == Device::kHost;
  const bool float32 = options.element == ElementType::kFloat32;
  require(float32 || !on_host, "GradientOptions::element", "kBfloat16", "be kFloat32 on the host");
  require(options.stream == nullptr || !on_host, "GradientOptions::stream", "set",
          "be null unless device is kCuda");
  require_same_on_all_ranks(core.plane, "Gradients",
                            {{"size", std::to_string(size)},
                             {"element", float32 ? "kFloat32" : "kBfloat16"},
                             {"device", on_host ? "kHost" : "kCuda"}});
  core_ = std::make_shared<GradientsCore>(allocate(core, size, options));
  std::erase_if(core.gradients, [](const auto& handle) { return handle.expired(); });
  core.gradients.push_back(core_);
}

std::span<float> Gradients::span() {
  return core_->buffer->values();
}

std::span<const float> Gradients::span() const {
  return core_->buffer->values();
}

void* Gradients::data() {
  return core_->buffer->data();
}

const void* Gradients::data() const {
  return core_->buffer->data();
}

std::size_t Gradients::size() const {
  return core_->size;
}

GradientsCore& core_of(Gradients& gradients) {
  return *gradients.core_;
}

}  // namespace limber
