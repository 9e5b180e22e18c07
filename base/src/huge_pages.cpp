#include "limber/base/internal/huge_pages.hpp"

#include <sys/mman.h>

#include <memory>

namespace limber {

void reserve_in_huge_pages(std::string& bytes, std::size_t size) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  bytes.reserve(size);
  void* start = bytes.data();
  if (std::align(kHugePage, kHugePage, start, size) != nullptr) {
    ::madvise(start, size / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace limber
