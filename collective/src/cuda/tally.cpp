#include "tally.hpp"

#include <numeric>
#include <utility>

namespace limber::cuda {

void Tally::reserve(unsigned blocks) {
  const std::size_t needed = reserved_ + kShareDoubles + blocks;
  if (needed > capacity_) {
    const std::size_t capacity = 2 * needed;
    Memory device = context_.allocate(2 * capacity * sizeof(double));
    host_ = context_.allocate_pinned(2 * capacity * sizeof(double));
    device_ = std::move(device);
    capacity_ = capacity;
  }
  reserved_ = needed;
}

void Tally::release(unsigned blocks) {
  reserved_ -= kShareDoubles + blocks;
}

Tally::Place Tally::add_row(unsigned blocks) {
  return {std::exchange(used_, used_ + kShareDoubles + blocks), blocks};
}

Summand Tally::summand() const {
  return {device_.get(), used_, Summand::Type::kDouble};
}

void Tally::queue_download(CUstream stream) const {
  for (const std::size_t half : {std::size_t{0}, capacity_}) {
    context_.copy_to_host(static_cast<double*>(host_.get()) + half,
                          static_cast<const double*>(device_.get()) + half, used_ * sizeof(double),
                          stream);
  }
}

Tally::Totals Tally::read(Place place) const {
  const TallyRow row = row_in(host_, place);
  const auto total = [&](const double* first) {
    return std::accumulate(first, first + place.blocks, 0.0);
  };
  return {*row.share, total(row.weighted_squares), total(row.mean_squares)};
}

TallyRow Tally::row_in(const Memory& memory, Place place) const {
  double* const first = static_cast<double*>(memory.get()) + place.offset;
  return {reinterpret_cast<Share*>(first), first + kShareDoubles, first + capacity_};
}

}  // namespace limber::cuda
