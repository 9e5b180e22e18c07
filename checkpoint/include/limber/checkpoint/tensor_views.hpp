#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace limber {
namespace detail {

template <class T>
constexpr std::string_view dtype_of() {
  static_assert(
      (std::integral<T> && sizeof(T) <= 8) || std::same_as<T, float> || std::same_as<T, double>,
      "name the dtype of these elements: add(name, values, shape, \"BF16\")");
  constexpr std::string_view kSigned[] = {"I8", "I16", "I32", "I64"};
  constexpr std::string_view kUnsigned[] = {"U8", "U16", "U32", "U64"};
  if (std::same_as<T, bool>) return "BOOL";
  if (std::floating_point<T>) return sizeof(T) == 4 ? "F32" : "F64";
  return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
}

}  // namespace detail

/// Named, shaped tensors in the trainer's own host memory, as a state for `job.track` that
/// `limber export` can read. It owns nothing: the memory must neither move nor end before it.
class TensorViews {
 public:
  /// `values` is a span, vector or array of numbers, in row-major order. Add every tensor before
  /// tracking, and in the same order at each launch. A mistake is a UsageError.
  template <std::ranges::contiguous_range Values>
    requires std::ranges::borrowed_range<Values>
  void add(const std::string& name, Values&& values, const std::vector<std::int64_t>& shape) {
    add(name, values, shape, detail::dtype_of<std::ranges::range_value_t<Values>>());
  }

  /// For elements that C++ has no type for. `dtype` is safetensors' name, such as "BF16".
  template <std::ranges::contiguous_range Values>
    requires std::ranges::borrowed_range<Values>
  void add(const std::string& name, Values&& values, const std::vector<std::int64_t>& shape,
           std::string_view dtype) {
    add_bytes(name, std::as_writable_bytes(std::span(values)), shape, dtype);
  }

  void save(std::ostream& out) const;
  /// Throws an Error that names the tensor if a saved name, type or shape differs.
  void load(std::istream& in);

 private:
  struct View {
    std::string name;
    std::string label;
    std::span<char> memory;
  };

  void add_bytes(const std::string& name, std::span<std::byte> memory,
                 const std::vector<std::int64_t>& shape, std::string_view dtype);

  std::vector<View> views_;
  mutable bool in_use_ = false;
};

}  // namespace limber
