#pragma once

// What the adapter's saved states have in common.

#include <fmt/format.h>

#include <cereal/archives/binary.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/vector.hpp>
#include <cstdint>
#include <string>

#include "limber/base/error.hpp"

namespace limber {

template <class T>
T read(cereal::BinaryInputArchive& archive) {
  T value{};
  archive(value);
  return value;
}

inline std::uint32_t read_format(cereal::BinaryInputArchive& archive, std::uint32_t newest) {
  const auto format = read<std::uint32_t>(archive);
  if (format < 1 || format > newest) {
    throw Error(fmt::format("its format is {}, but this version reads up to {}", format, newest));
  }
  return format;
}

inline void expect_same(const std::string& saved, const std::string& present) {
  if (saved != present) throw Error(fmt::format("it has {}, but the program {}", saved, present));
}

}  // namespace limber
