#include "limber/checkpoint/internal/tensor_info.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

static_assert(std::endian::native == std::endian::little, "values are stored as they lie");

using nlohmann::json;

constexpr std::size_t kMaxDimensions = 64;

constexpr auto kDtypes = std::to_array<Dtype>({
    {"F64", "Double", 8},
    {"F32", "Float", 4},
    {"F16", "Half", 2},
    {"BF16", "BFloat16", 2},
    {"F8_E4M3", "Float8_e4m3fn", 1},
    {"F8_E5M2", "Float8_e5m2", 1},
    {"C64", "ComplexFloat", 8},
    {"I64", "Long", 8},
    {"I32", "Int", 4},
    {"I16", "Short", 2},
    {"I8", "Char", 1},
    {"U64", "UInt64", 8},
    {"U32", "UInt32", 4},
    {"U16", "UInt16", 2},
    {"U8", "Byte", 1},
    {"BOOL", "Bool", 1},
});

std::optional<Dtype> find_dtype(std::string_view Dtype::* field, std::string_view name) {
  const auto* found = std::ranges::find(kDtypes, name, field);
  return found == kDtypes.end() ? std::nullopt : std::optional(*found);
}

bool is_utf8(const std::string& text) {
  try {
    std::ignore = json(text).dump();
    return true;
  } catch (const json::type_error&) {
    return false;
  }
}

}  // namespace

std::optional<Dtype> dtype_with_file_name(std::string_view name) {
  return find_dtype(&Dtype::file_name, name);
}

std::optional<Dtype> dtype_with_torch_name(std::string_view name) {
  return find_dtype(&Dtype::torch_name, name);
}

std::uint64_t TensorInfo::bytes() const {
  if (shape.size() > kMaxDimensions) {
    throw UsageError(fmt::format("tensor {} has {} dimensions, but may have at most {}",
                                 quote_name(name), shape.size(), kMaxDimensions));
  }
  // A zero counts as one here, since an empty tensor's strides must not overflow either.
  auto product = static_cast<std::int64_t>(dtype.bytes);
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(product, std::max<std::int64_t>(size, 1), &product)) {
      throw UsageError(fmt::format("tensor {} has the impossible shape [{}]", quote_name(name),
                                   fmt::join(shape, ", ")));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : product;
}

void require_storable(const std::vector<TensorInfo>& tensors) {
  std::set<std::string_view> names;
  for (const TensorInfo& tensor : tensors) {
    const std::string shown = quote_name(tensor.name);
    require(is_utf8(tensor.name), "a tensor's name", shown, "be UTF-8");
    require(tensor.name != "__metadata__", "a tensor's name", shown,
            "not be the one that safetensors reserves");
    require(names.insert(tensor.name).second, "a tensor's name", shown, "differ from the others");
    std::ignore = tensor.bytes();
  }
}

std::string quote_name(std::string_view name) {
  constexpr std::size_t kLongest = 200;
  const std::string shown(name.substr(0, kLongest));
  return json(name.size() > kLongest ? shown + "..." : shown)
      .dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace limber
