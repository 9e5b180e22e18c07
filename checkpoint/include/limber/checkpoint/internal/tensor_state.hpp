#pragma once

// The state that a TorchModel's module and TensorViews both save, as docs/weights.md specifies it.

#include "limber/checkpoint/internal/tensor_info.hpp"

namespace limber {

inline constexpr std::uint32_t kTensorStateFormat = 1;

/// Such as "fc.weight as Float[2, 8]".
std::string label_of(const TensorInfo& tensor);

struct SavedTensor {
  TensorInfo info;
  std::string_view values;  ///< Within the state's bytes.
};

/// Nothing if the bytes are those of another kind of state. Throws a UsageError for a tensor that
/// safetensors cannot hold.
std::optional<std::vector<SavedTensor>> decode_tensor_state(std::string_view bytes);

}  // namespace limber
