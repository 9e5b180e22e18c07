#include "limber/metrics/internal/nvtx.hpp"

#ifdef LIMBER_HAS_NVTX

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

namespace limber {
namespace {

nvtxEventAttributes_t range_named(const char* name) {
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = sizeof(range);
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = name;
  return range;
}

}  // namespace

bool Nvtx::built() {
  return true;
}

// A profiler names its library in this variable.
Nvtx::Nvtx() : attached_(std::getenv("NVTX_INJECTION64_PATH") != nullptr) {
  if (attached_) domain_ = nvtxDomainCreateA("Limber");
}

void Nvtx::push_scope(const char* name) const {
  if (attached_) nvtxRangePushA(name);
}

void Nvtx::pop_scope() const {
  if (attached_) nvtxRangePop();
}

void Nvtx::push_step_part(const char* name) const {
  if (!attached_) return;
  const nvtxEventAttributes_t range = range_named(name);
  nvtxDomainRangePushEx(static_cast<nvtxDomainHandle_t>(domain_), &range);
}

void Nvtx::pop_step_part() const {
  if (attached_) nvtxDomainRangePop(static_cast<nvtxDomainHandle_t>(domain_));
}

void Nvtx::open_window() {
  if (!attached_) return;
  // By default Nsight Systems matches a capture range against registered strings only.
  nvtxEventAttributes_t range = range_named(nullptr);
  range.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  range.message.registered = nvtxDomainRegisterStringA(nullptr, "limber_window");
  window_ = nvtxRangeStartEx(&range);
}

void Nvtx::close_window() const {
  if (attached_) nvtxRangeEnd(window_);
}

}  // namespace limber

#else

namespace limber {

bool Nvtx::built() {
  return false;
}

Nvtx::Nvtx() = default;
void Nvtx::push_scope(const char* /*name*/) const {}
void Nvtx::pop_scope() const {}
void Nvtx::push_step_part(const char* /*name*/) const {}
void Nvtx::pop_step_part() const {}
void Nvtx::open_window() {}
void Nvtx::close_window() const {}

}  // namespace limber

#endif
