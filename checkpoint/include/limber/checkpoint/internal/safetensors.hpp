#pragma once

#include <functional>

#include "limber/base/internal/file_system.hpp"
#include "limber/checkpoint/internal/tensor_info.hpp"

namespace limber {

/// Reads a safetensors file from front to back.
class SafetensorsReader {
 public:
  /// Checks the whole header against the file's size. A UsageError names the file and the tensor.
  explicit SafetensorsReader(const std::filesystem::path& path,
                             FileSystem& files = FileSystem::real());

  /// In the order of their values in the file.
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return tensors_; }

  /// Fills `values`, which must be of that tensor's size. Each index must exceed the one before.
  void read(std::size_t index, std::span<char> values);

 private:
  std::unique_ptr<ReadableFile> file_;
  std::vector<TensorInfo> tensors_;
  std::size_t next_ = 0;
};

/// Gives the values of the tensor at an index. They need last only until the next call.
using TensorValues = std::function<std::string_view(std::size_t index)>;

/// Replaces the file atomically and durably, asking for one tensor's values at a time.
void write_safetensors(const std::filesystem::path& path, const std::vector<TensorInfo>& tensors,
                       const TensorValues& values_of, FileSystem& files = FileSystem::real());

}  // namespace limber
