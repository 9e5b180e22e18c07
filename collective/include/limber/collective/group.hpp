#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

namespace limber {

class ControlPlane;
class Group;

namespace detail {

struct Operation;
using Combine = std::function<void(std::string& total, std::string_view part)>;

/// A value as an array of elements: one for a scalar, any number for a vector or a string.
template <class T>
struct Elements {
  using Element = T;
  static constexpr bool kResizable = false;
};
template <class T>
struct Elements<std::vector<T>> {
  using Element = T;
  static constexpr bool kResizable = true;
};
template <>
struct Elements<std::string> : Elements<std::vector<char>> {};

template <class T>
std::string to_bytes(const T& value) {
  using Element = typename Elements<T>::Element;
  static_assert(std::is_trivially_copyable_v<Element>,
                "collectives take a trivially copyable value, a vector of those, or a string");
  if constexpr (Elements<T>::kResizable) {
    return {reinterpret_cast<const char*>(value.data()), value.size() * sizeof(Element)};
  } else {
    return {reinterpret_cast<const char*>(&value), sizeof(T)};
  }
}

template <class T>
T from_bytes(std::string_view bytes) {
  T value{};
  if constexpr (Elements<T>::kResizable) {
    value.resize(bytes.size() / sizeof(typename Elements<T>::Element));
    bytes.copy(reinterpret_cast<char*>(value.data()), bytes.size());
  } else {
    bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  }
  return value;
}

template <class Element, class Op>
Combine elementwise(Op op) {
  return [op](std::string& total, std::string_view part) {
    for (std::size_t at = 0; at < total.size(); at += sizeof(Element)) {
      const auto left = from_bytes<Element>(std::string_view(total).substr(at));
      const auto result = static_cast<Element>(op(left, from_bytes<Element>(part.substr(at))));
      std::memcpy(&total[at], &result, sizeof(Element));
    }
  };
}

bool is_done(const Operation& operation);
std::string wait_for(ControlPlane& plane, const Operation& operation);

}  // namespace detail

/// The result of an asynchronous allreduce. It must not outlive its group.
template <class T>
class [[nodiscard]] Future {
 public:
  /// Whether get() would return without waiting.
  [[nodiscard]] bool ready() const { return detail::is_done(*operation_); }
  T get() const { return detail::from_bytes<T>(detail::wait_for(*plane_, *operation_)); }

 private:
  friend class Group;
  Future(ControlPlane& plane, std::shared_ptr<const detail::Operation> operation)
      : plane_(&plane), operation_(std::move(operation)) {}

  ControlPlane* plane_;
  std::shared_ptr<const detail::Operation> operation_;
};

/// Small collectives among a job's ranks. Every rank makes the same calls in the same order, from
/// the training thread; ranks that do not are told so. A value is trivially copyable, a vector of
/// such, or a string.
class Group {
 public:
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int num_nodes() const;
  /// This rank's place among the ranks of its node.
  [[nodiscard]] int local_rank() const;

  void barrier();

  /// Returns the value that `root` passed, which may be of any length.
  template <class T>
  [[nodiscard]] T broadcast(const T& value, int root = 0) {
    return detail::from_bytes<T>(broadcast_bytes(detail::to_bytes(value), root, typeid(T)));
  }

  /// Every rank's value, in rank order. They may be of any lengths.
  template <class T>
  [[nodiscard]] std::vector<T> allgather(const T& value) {
    std::vector<T> values;
    for (const std::string& bytes : allgather_bytes(detail::to_bytes(value), typeid(T))) {
      values.push_back(detail::from_bytes<T>(bytes));
    }
    return values;
  }

  /// Combines the ranks' values, at most 8 MiB each, element by element. `op` is associative and
  /// commutative and runs on another thread. Every rank gets the same bits.
  template <class T, class Op = std::plus<>>
  [[nodiscard]] T allreduce(const T& value, Op op = {}) {
    return allreduce_async(value, std::move(op)).get();
  }

  template <class T, class Op = std::plus<>>
  Future<T> allreduce_async(const T& value, Op op = {}) {
    using Element = typename detail::Elements<T>::Element;
    return {*plane_, start_allreduce(detail::to_bytes(value), typeid(T), typeid(Op),
                                     detail::elementwise<Element>(std::move(op)))};
  }

 private:
  friend class ControlPlane;
  explicit Group(ControlPlane& plane) : plane_(&plane) {}

  std::string broadcast_bytes(std::string bytes, int root, const std::type_info& type);
  std::vector<std::string> allgather_bytes(std::string_view bytes, const std::type_info& type);
  std::shared_ptr<const detail::Operation> start_allreduce(std::string bytes,
                                                           const std::type_info& type,
                                                           const std::type_info& op,
                                                           detail::Combine combine);

  ControlPlane* plane_;
};

}  // namespace limber
