#pragma once

#include <optional>
#include <span>
#include <vector>

#include "early_reduction.hpp"
#include "limber/runtime/internal/adapter.hpp"
#include "tensors.hpp"

namespace limber {

/// The gradients of a set of parameters, as views into a few Gradients.
///
/// A parameter's grad() is the truth: undefined if it is unused so far, and anything that is not
/// its view, as after zero_grad(), is moved there. So nothing is zeroed in the usual case. A type
/// that the device cannot reduce is copied to float32 and back.
class Buckets {
 public:
  /// Each gradient starts at a multiple of this many elements.
  static constexpr std::int64_t kAlignment = 32;

  /// Where a parameter's gradient starts, if the buckets are laid end to end.
  struct Extent {
    at::Tensor parameter;
    std::int64_t offset = 0;
  };

  /// Collective. The parameters are distinct and on one device. They are laid out last to first,
  /// the order in which a backward pass tends to reach them.
  Buckets(Job& job, std::vector<at::Tensor> parameters, std::size_t bucket_bytes);
  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;
  ~Buckets();

  [[nodiscard]] bool holds_exactly(std::span<const at::Tensor> parameters) const;
  /// Whether some Buckets hold it.
  static bool is_taken(const at::Tensor& parameter);

  [[nodiscard]] std::vector<Extent> extents() const;
  /// Of the buckets end to end, each padded to kAlignment.
  [[nodiscard]] std::int64_t padded_size() const;
  /// As GradientBuffer::weigh_norms, with padded_size() factors or none.
  void weigh_norms(std::span<const float> factors);

  /// While it lives, buckets start their reductions in order, as a backward pass completes them.
  class Overlap {
   public:
    Overlap(Buckets& buckets, double weight);
    Overlap(const Overlap&) = delete;
    Overlap& operator=(const Overlap&) = delete;
    ~Overlap();

   private:
    Buckets& buckets_;
  };

  /// Completes the micro-batch in every bucket that has not started, and appends all to `list`.
  void collect(std::vector<Gradients*>& list);
  /// After the reduction: gives each parameter that any rank used its view, and the others none.
  /// `counted` says whether this rank's last micro-batch had any weight. Returns the parameters on
  /// the host whose gradients were all sparse by rows.
  std::vector<at::Tensor> publish(bool counted);

 private:
  class Hook;

  struct Slot {
    at::Tensor parameter;
    std::int64_t offset = 0;
    at::Tensor view;
    bool arrived = false;  // in the backward pass that overlaps
    bool sparse = false;   // as the latest micro-batch's gradient came

    [[nodiscard]] bool converts() const { return view.scalar_type() != parameter.scalar_type(); }
    void adopt_gradient() const;
    void publish(bool used) const;
  };

  struct Bucket {
    FlatGradients flat;
    std::vector<Slot> slots;
    // They follow the gradients: for each slot one that is not 0 if it is used, and then for each
    // one that is not 0 if its gradient was dense.
    at::Tensor marks;
    EarlyBuffer* host_buffer = nullptr;
    std::int64_t offset = 0;
    std::size_t arrivals = 0;

    [[nodiscard]] bool all_dense() const;
    void complete();
  };

  void add_bucket(Job& job, std::vector<Slot> slots, std::int64_t size, at::ScalarType type);
  void note_gradient(std::size_t bucket, std::size_t slot);
  void start_complete_buckets();

  JobView runtime_;
  std::vector<at::Tensor> parameters_;
  std::vector<Bucket> buckets_;
  std::optional<double> overlap_weight_;
  std::size_t started_ = 0;
  ReductionThread thread_;
};

}  // namespace limber
