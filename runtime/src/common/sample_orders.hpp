#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/sampler.hpp"

namespace limber {

/// A loader's trips through its dataset, each in an order of its own, laid end to end.
struct SampleOrders {
  std::uint64_t seed = 0;
  bool shuffle = false;
  std::int64_t first = 0;  ///< The number of the order at which offsets begin.
  std::int64_t first_size = 0;
  std::int64_t later_size = 0;
};

/// Finds the samples that stand at offsets of the orders.
class OrderReader {
 public:
  OrderReader() = default;
  explicit OrderReader(const SampleOrders& orders) : orders_(orders) {}

  /// Fills both spans, from `offset` on.
  void read(std::int64_t offset, std::span<std::int64_t> indices, std::span<std::uint64_t> seeds);

 private:
  void open(std::int64_t order, std::int64_t size);

  SampleOrders orders_;
  std::optional<std::int64_t> open_order_;  // kept, since a small permutation is a table
  std::optional<Permutation> permutation_;
  std::uint64_t sample_seed_ = 0;
};

}  // namespace limber
