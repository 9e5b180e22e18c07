#include "common/sample_orders.hpp"

#include <algorithm>
#include <numeric>

namespace limber {

void OrderReader::read(std::int64_t offset, std::span<std::int64_t> indices,
                       std::span<std::uint64_t> seeds) {
  while (!indices.empty()) {
    const std::int64_t beyond = offset - orders_.first_size;
    const std::int64_t size = beyond < 0 ? orders_.first_size : orders_.later_size;
    const std::int64_t position = beyond < 0 ? offset : beyond % size;
    open(orders_.first + (beyond < 0 ? 0 : 1 + beyond / size), size);

    const auto part = indices.first(std::min(std::ssize(indices), size - position));
    std::iota(part.begin(), part.end(), position);
    if (permutation_) permutation_->apply(part);
    std::ranges::transform(part, seeds.begin(),
                           [this](std::int64_t index) { return derive_seed(sample_seed_, index); });
    offset += std::ssize(part);
    indices = indices.subspan(part.size());
    seeds = seeds.subspan(part.size());
  }
}

// A checkpoint taken in the middle of an order relies on these keys never changing.
void OrderReader::open(std::int64_t order, std::int64_t size) {
  if (open_order_ == order) return;
  open_order_ = order;
  const std::uint64_t key =
      order == 0 ? orders_.seed : derive_seed(derive_seed(orders_.seed, "orders"), order);
  sample_seed_ = derive_seed(key, "samples");
  if (orders_.shuffle) permutation_.emplace(size, key);
}

}  // namespace limber
