#include "state/bulk_copy.hpp"

#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "state/bulk_copy.cpp"
#include <hwy/foreach_target.h>  // must precede highway.h

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace limber::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Past the caches, so that the target is not read first.
void stream_bytes(std::uint8_t* to, const std::uint8_t* from, std::size_t size) {
  const hn::ScalableTag<std::uint8_t> d;
  const std::size_t n = hn::Lanes(d);
  const std::size_t run = 4 * n;
  std::size_t at = run - reinterpret_cast<std::uintptr_t>(to) % run;
  std::memcpy(to, from, at);
  for (; at + run <= size; at += run) {
    const auto v0 = hn::LoadU(d, from + at), v1 = hn::LoadU(d, from + at + n);
    const auto v2 = hn::LoadU(d, from + at + 2 * n), v3 = hn::LoadU(d, from + at + 3 * n);
    hn::Stream(v0, d, to + at);
    hn::Stream(v1, d, to + at + n);
    hn::Stream(v2, d, to + at + 2 * n);
    hn::Stream(v3, d, to + at + 3 * n);
  }
  hwy::FlushStream();
  std::memcpy(to + at, from + at, size - at);
}

}  // namespace limber::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace limber {

HWY_EXPORT(stream_bytes);

void bulk_copy(char* to, const char* from, std::size_t size) {
  constexpr std::size_t kLeastStreamed = 1 << 15;
  if (size < kLeastStreamed) {
    std::memcpy(to, from, size);
    return;
  }
  HWY_DYNAMIC_DISPATCH(stream_bytes)
  (reinterpret_cast<std::uint8_t*>(to), reinterpret_cast<const std::uint8_t*>(from), size);
}

}  // namespace limber
#endif
