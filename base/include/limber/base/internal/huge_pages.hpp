#pragma once

#include <cstddef>
#include <string>

namespace limber {

/// Reserves room, and asks for huge pages in it, which are several times quicker to touch first.
void reserve_in_huge_pages(std::string& bytes, std::size_t size);

}  // namespace limber
