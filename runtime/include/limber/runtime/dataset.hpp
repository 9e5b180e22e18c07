#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>

namespace limber {

struct FetchRequest {
  std::span<const std::int64_t> indices;
  /// One for each index, for augmentation. It differs between training passes, and never
  /// depends on the rank or the batch.
  std::span<const std::uint64_t> seeds;
};

/// Has a size(), and a fetch() that takes the indices or a FetchRequest and returns any batch.
template <class T>
concept Dataset = requires(T& dataset) {
  { dataset.size() } -> std::convertible_to<std::int64_t>;
} && (requires(T& dataset, const FetchRequest& request) { dataset.fetch(request.indices); } ||
      requires(T& dataset, const FetchRequest& request) { dataset.fetch(request); });

namespace detail {

template <Dataset T>
auto fetch(T& dataset, const FetchRequest& request) {
  if constexpr (requires { dataset.fetch(request.indices); }) {
    return dataset.fetch(request.indices);
  } else {
    return dataset.fetch(request);
  }
}

/// Holds one fetched batch, whose type the library does not know.
class BatchSlot {
 public:
  virtual ~BatchSlot() = default;
  virtual void fill(const FetchRequest& request) = 0;
};

template <Dataset T>
class BatchSlotOf final : public BatchSlot {
 public:
  using Batch = decltype(fetch(std::declval<T&>(), FetchRequest()));

  explicit BatchSlotOf(T& dataset) : dataset_(&dataset) {}
  void fill(const FetchRequest& request) override {
    batch_.reset();
    batch_.emplace(fetch(*dataset_, request));
  }
  static Batch& batch_in(BatchSlot& slot) { return *static_cast<BatchSlotOf&>(slot).batch_; }

 private:
  T* dataset_;
  std::optional<Batch> batch_;
};

struct AnyDataset {
  template <Dataset T>
  explicit AnyDataset(T& dataset)
      : size([&dataset] { return static_cast<std::int64_t>(dataset.size()); }),
        make_slot([&dataset] { return std::make_unique<BatchSlotOf<T>>(dataset); }) {}

  std::function<std::int64_t()> size;
  std::function<std::unique_ptr<BatchSlot>()> make_slot;
};

/// The micro-batch that a loader is at.
struct Fetched {
  BatchSlot* slot = nullptr;
  FetchRequest request;
};

}  // namespace detail
}  // namespace limber
