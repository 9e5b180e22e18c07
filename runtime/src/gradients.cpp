#include "limber/runtime/gradients.hpp"

#include "agreement.hpp"
#include "job_core.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {

Gradients::Gradients(Job& job, std::size_t size, GradientOptions options) {
  constexpr std::size_t kMaxSize = std::size_t{1} << 40;
  JobCore& core = core_of(job);
  core.check_alive();
  require(size >= 1 && size <= kMaxSize, "the size of Gradients", size, "be from 1 to 2^40");
  require_same_on_all_ranks(core.plane, "Gradients", {{"size", std::to_string(size)}});
  core_ = std::make_shared<GradientsCore>(GradientsCore{core.reducer.allocate(size), options});
  std::erase_if(core.gradients, [](const auto& handle) { return handle.expired(); });
  core.gradients.push_back(core_);
}

std::span<float> Gradients::span() {
  return core_->buffer->values();
}

std::span<const float> Gradients::span() const {
  return core_->buffer->values();
}

GradientsCore& core_of(Gradients& gradients) {
  return *gradients.core_;
}

}  // namespace limber
