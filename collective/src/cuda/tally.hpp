#pragma once

#include "communicator.hpp"
#include "context.hpp"

namespace limber::cuda {

/// The weights and norms of all gradients that a step reduces, end to end, so that one call of
/// NCCL sums them. Rows lie in the order in which they were added, which is the same on all ranks.
class Tally {
 public:
  struct Place {
    std::size_t offset = 0;
    unsigned blocks = 0;
  };
  struct Totals {
    Share share;
    double weighted_squares = 0;
    double mean_squares = 0;
  };

  explicit Tally(const Context& context) : context_(context) {}

  /// Makes room for one more row, or gives it back. The device must not be using any row.
  void reserve(unsigned blocks);
  void release(unsigned blocks);

  Place add_row(unsigned blocks);
  void clear() { used_ = 0; }
  [[nodiscard]] TallyRow on_device(Place place) const { return row_in(device_, place); }

  /// What is to be summed over the ranks.
  [[nodiscard]] Summand summand() const;
  void queue_download(CUstream stream) const;
  /// Once the download has ended.
  [[nodiscard]] Totals read(Place place) const;

 private:
  [[nodiscard]] TallyRow row_in(const Memory& memory, Place place) const;

  const Context& context_;
  // Each has two halves of `capacity_` doubles: what the ranks sum, then the means' squares.
  Memory device_;
  Memory host_;
  std::size_t capacity_ = 0;
  std::size_t reserved_ = 0;
  std::size_t used_ = 0;
};

}  // namespace limber::cuda
