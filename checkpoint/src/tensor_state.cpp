#include "limber/checkpoint/internal/tensor_state.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "limber/base/error.hpp"

namespace limber {
namespace {

constexpr std::string_view kAfterName = " as ";

/// Removes a number from the front of `bytes`.
template <class Integer>
std::optional<Integer> take_number(std::string_view& bytes) {
  Integer number = 0;
  if (bytes.size() < sizeof number) return std::nullopt;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  bytes.remove_prefix(sizeof number);
  return number;
}

/// Removes a length, and that many bytes.
std::optional<std::string_view> take_counted(std::string_view& bytes) {
  const auto length = take_number<std::uint64_t>(bytes);
  if (!length || *length > bytes.size()) return std::nullopt;
  const std::string_view taken = bytes.substr(0, *length);
  bytes.remove_prefix(*length);
  return taken;
}

/// The sizes at the front of text such as "2, 8]".
std::vector<std::int64_t> leading_sizes(std::string_view text) {
  std::vector<std::int64_t> sizes;
  for (std::int64_t size = 0;; sizes.push_back(size)) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    if (error != std::errc()) return sizes;
    text.remove_prefix(std::min(text.size(), end - text.data() + std::strlen(", ")));
  }
}

std::optional<TensorInfo> parse_label(std::string_view label) {
  // From the end, since a name may hold anything.
  const std::size_t name_end = label.rfind(kAfterName);
  const std::size_t bracket = label.find('[', name_end);
  if (bracket == std::string_view::npos) return std::nullopt;
  const std::string_view type = label.substr(0, bracket).substr(name_end + kAfterName.size());
  TensorInfo tensor{.name = std::string(label.substr(0, name_end)),
                    .dtype = dtype_with_torch_name(type).value_or(Dtype{.torch_name = type}),
                    .shape = leading_sizes(label.substr(bracket + 1))};
  if (label_of(tensor) != label) return std::nullopt;
  if (tensor.dtype.file_name.empty()) {
    throw UsageError(fmt::format("tensor {} is {}, which safetensors cannot hold",
                                 quote_name(tensor.name), quote_name(type)));
  }
  return tensor;
}

}  // namespace

std::string label_of(const TensorInfo& tensor) {
  return fmt::format("{}{}{}[{}]", tensor.name, kAfterName, tensor.dtype.torch_name,
                     fmt::join(tensor.shape, ", "));
}

std::optional<std::vector<SavedTensor>> decode_tensor_state(std::string_view bytes) {
  if (take_number<std::uint32_t>(bytes) != kTensorStateFormat) return std::nullopt;
  const auto count = take_number<std::uint64_t>(bytes);
  if (!count) return std::nullopt;
  std::vector<SavedTensor> tensors;
  while (tensors.size() < *count) {
    const auto label = take_counted(bytes);
    const auto values = take_counted(bytes);
    if (!label || !values) return std::nullopt;
    std::optional<TensorInfo> info = parse_label(*label);
    if (!info || info->bytes() != values->size()) return std::nullopt;
    tensors.push_back({std::move(*info), *values});
  }
  if (!bytes.empty()) return std::nullopt;
  return tensors;
}

}  // namespace limber
