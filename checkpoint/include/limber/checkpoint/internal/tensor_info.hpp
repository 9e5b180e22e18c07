#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace limber {

/// A type of element that safetensors has.
struct Dtype {
  std::string_view file_name;   ///< In a safetensors header, such as "F32".
  std::string_view torch_name;  ///< In LibTorch and in saved states, such as "Float".
  std::uint64_t bytes = 0;
};

std::optional<Dtype> dtype_with_file_name(std::string_view name);
std::optional<Dtype> dtype_with_torch_name(std::string_view name);

/// All of a tensor but its values, which are little-endian and row-major.
struct TensorInfo {
  std::string name;
  Dtype dtype;
  std::vector<std::int64_t> shape;

  /// Throws a UsageError if a dimension is negative, or the shape is too large to exist.
  [[nodiscard]] std::uint64_t bytes() const;
};

/// Throws a UsageError unless each tensor has a possible shape, and a name of its own that a
/// safetensors header can hold.
void require_storable(const std::vector<TensorInfo>& tensors);

/// A name that came from a file, for a message: in quotes, escaped, and cut if it is long.
std::string quote_name(std::string_view name);

}  // namespace limber
