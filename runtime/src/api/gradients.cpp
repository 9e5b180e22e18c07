#include "limber/runtime/gradients.hpp"

#include "common/agreement.hpp"
#include "engine/job_core.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {

Gradients::Gradients(Job& job, std::size_t size, GradientOptions options) {
  constexpr std::size_t kMaxSize = std::size_t{1} << 40;
  JobCore& core = core_of(job);
  core.stops.check_alive();
  require(size >= 1 && size <= kMaxSize, "the size of Gradients", size, "be from 1 to 2^40");
  const bool on_host = options.device == Device::kHost;
  const bool float32 = options.element == ElementType::kFloat32;
  require(float32 || !on_host, "GradientOptions::element", "kBfloat16", "be kFloat32 on the host");
  require(options.stream == nullptr || !on_host, "GradientOptions::stream", "set",
          "be null unless device is kCuda");
  require_same_on_all_ranks(core.job.plane, "Gradients",
                            {{"size", std::to_string(size)},
                             {"element", float32 ? "kFloat32" : "kBfloat16"},
                             {"device", on_host ? "kHost" : "kCuda"}});
  core_ = core.allocate_gradients(size, options);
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

}  // namespace limber
