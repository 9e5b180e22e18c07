#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "limber/checkpoint/internal/safetensors.hpp"
#include "support/process.hpp"

namespace limber::test {

/// Each tensor of a safetensors file as "name DTYPE[shape] bytes", in the file's order.
inline std::vector<std::string> contents_of(const std::filesystem::path& path,
                                            FileSystem& files = FileSystem::real()) {
  SafetensorsReader reader(path, files);
  std::vector<std::string> contents;
  for (const TensorInfo& tensor : reader.tensors()) {
    std::string values(tensor.bytes(), '\0');
    reader.read(contents.size(), values);
    contents.push_back(fmt::format("{} {}[{}] {}", tensor.name, tensor.dtype.file_name,
                                   fmt::join(tensor.shape, ", "), values));
  }
  return contents;
}

inline Outcome run_export(const std::string& directory, const std::string& state,
                          const std::string& output) {
  return run_command(
      {program("limber"), "export", directory, "--state", state, "--output", output});
}

template <class Element>
std::string raw(const std::vector<Element>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Element)};
}

}  // namespace limber::test
