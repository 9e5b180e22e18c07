#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "exchange.hpp"
#include "table_gradient.hpp"
#include "tensors.hpp"

namespace limber {

/// The gradients of tables on the host, of which a step touches few rows. Ranks exchange only
/// those rows, and each adds them up in the same order, so a step's cost does not grow with a
/// table.
class SparseGradients {
 public:
  /// Collective.
  SparseGradients(Job& job, std::vector<at::Tensor> parameters)
      : parameters_(std::move(parameters)), gradients_(job, 1, {.zero_on_advance = false}) {
    auto buffer = std::make_unique<Buffer>(JobView(job).plane(), parameters_);
    buffer_ = buffer.get();
    buffer_of(gradients_) = std::move(buffer);
    for (const at::Tensor& parameter : parameters_) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter, std::make_unique<Claim>());
    }
  }
  SparseGradients(const SparseGradients&) = delete;
  SparseGradients& operator=(const SparseGradients&) = delete;
  ~SparseGradients() {
    for (const at::Tensor& parameter : parameters_) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
    }
  }

  [[nodiscard]] std::span<const at::Tensor> parameters() const { return parameters_; }
  [[nodiscard]] Gradients& gradients() { return gradients_; }

  /// After the reduction: gives each parameter its mean, or none if no rank used it. Returns those
  /// that got a dense gradient anywhere, as a table does that is also an output layer.
  std::vector<at::Tensor> publish() {
    const PlainArithmetic plain;
    std::vector<at::Tensor> dense;
    for (Table& table : buffer_->tables) {
      at::Tensor& gradient = table.parameter.mutable_grad();
      const at::Tensor mean = std::exchange(table.mean, {});
      if (!mean.defined()) {
        gradient.reset();
      } else if (table.mean_is_dense) {
        gradient = at::empty_like(table.parameter).copy_(mean.to_dense());
        dense.push_back(table.parameter);
      } else {
        if (!table.published) table.published = c10::make_intrusive<TableGradient>(table.parameter);
        gradient = table.published->fill(mean);
      }
    }
    return dense;
  }

 private:
  // For Buckets::is_taken.
  struct Claim final : torch::autograd::PostAccumulateGradHook {
    void operator()(const at::Tensor& /*parameter*/) override {}
  };

  struct Table {
    at::Tensor parameter;
    c10::intrusive_ptr<TableGradient> published{};
    // Of the micro-batches so far; the values are weighted.
    std::vector<at::Tensor> rows{};
    std::vector<at::Tensor> values{};
    bool dense = false;

    at::Tensor mean{};
    bool mean_is_dense = false;

    [[nodiscard]] at::ScalarType sum_type() const { return summed_as(parameter.scalar_type()); }

    // Empties the lists. The sum of one piece needs no sorting.
    at::Tensor take_sum() {
      const bool one = rows.size() == 1;
      const at::Tensor sum = at::_sparse_coo_tensor_unsafe(
          one ? rows[0] : at::cat(rows, 1), one ? values[0] : at::cat(values), parameter.sizes(),
          at::TensorOptions(sum_type()).layout(at::kSparse), /*is_coalesced=*/one);
      rows.clear();
      values.clear();
      return sum.coalesce();
    }
  };

  struct Totals {
    double weight = 0;
    double squares = 0;  // Σ weight·|gradient|²
    std::int32_t parts = 0;
    std::int32_t flags = 0;
  };

  class Buffer final : public GradientBuffer {
   public:
    Buffer(ControlPlane& plane, std::span<const at::Tensor> parameters) : plane_(plane) {
      for (const at::Tensor& parameter : parameters) tables.push_back({parameter});
    }

    std::span<float> values() override { return {}; }
    [[nodiscard]] std::size_t bytes() const override { return 0; }
    void zero() override {}

    void accumulate(double weight) override {
      if (weight <= 0) return;
      const PlainArithmetic plain;
      totals_.weight += weight;
      ++totals_.parts;
      for (Table& table : tables) {
        at::Tensor gradient = table.parameter.grad();
        if (!gradient.defined()) continue;
        if (!is_sparse_by_rows(gradient)) {
          table.dense = true;
          gradient = gradient.to_dense().to_sparse(1);
        }
        gradient = gradient.to(table.sum_type()).coalesce();
        totals_.squares += weight * squared_norm(gradient._values());
        table.rows.push_back(gradient._indices().clone());  // they may be the batch's own memory
        table.values.push_back(gradient._values().mul(weight));
      }
    }

    void discard_accumulated() override {
      totals_ = {};
      for (Table& table : tables) table = {table.parameter, table.published};
    }

    Reduction reduce(double weight, bool flag) override {
      const PlainArithmetic plain;
      accumulate(weight);
      totals_.flags = flag ? 1 : 0;
      if (plane_.size() > 1) {
        for (const std::string& bytes :
             gather_from_ranks(plane_, "the reduction of sparse gradients", take_packed())) {
          add_packed(bytes);
        }
      }
      const Totals totals = std::exchange(totals_, {});
      Reduction result{.weight = totals.weight, .parts = totals.parts, .flagged = totals.flags > 0};
      for (Table& table : tables) {
        table.mean_is_dense = std::exchange(table.dense, false);
        table.mean = table.rows.empty() ? at::Tensor() : table.take_sum();
        if (table.mean.defined())
          result.mean_sqr += squared_norm(table.mean._values().div_(totals.weight));
      }
      result.scatter = totals.squares - totals.weight * result.mean_sqr;
      return result;
    }

    std::vector<Table> tables;

   private:
    enum class Use : char { kNone, kSparse, kDense };

    // Without LibTorch, whose sums on the host depend on the number of threads.
    static double squared_norm(const at::Tensor& values) {
      const at::Tensor dense = values.contiguous();
      const auto sum_squares = [count = dense.numel()](const auto* elements) {
        std::array<double, 8> sums{};
        for (std::int64_t at = 0; at < count; ++at) {
          sums[at % sums.size()] += static_cast<double>(elements[at]) * elements[at];
        }
        return std::accumulate(sums.begin(), sums.end(), 0.0);
      };
      return dense.scalar_type() == at::kDouble ? sum_squares(dense.const_data_ptr<double>())
                                                : sum_squares(dense.const_data_ptr<float>());
    }

    std::string take_packed() {
      std::string bytes = detail::to_bytes(std::exchange(totals_, {}));
      for (Table& table : tables) {
        const Use used = table.dense ? Use::kDense : Use::kSparse;
        bytes += static_cast<char>(table.rows.empty() ? Use::kNone : used);
        if (table.rows.empty()) continue;
        const at::Tensor sum = table.take_sum();
        pack(sum._indices(), bytes);
        pack(sum._values(), bytes);
      }
      return bytes;
    }

    void add_packed(std::string_view bytes) {
      const auto part = unpack<Totals>(bytes);
      totals_ = {totals_.weight + part.weight, totals_.squares + part.squares,
                 totals_.parts + part.parts, totals_.flags + part.flags};
      for (Table& table : tables) {
        const auto use = unpack<Use>(bytes);
        if (use == Use::kNone) continue;
        table.dense = table.dense || use == Use::kDense;
        std::vector<std::int64_t> sizes = table.parameter.sizes().vec();
        sizes[0] = table.rows.emplace_back(unpack(at::kLong, bytes).unsqueeze(0)).numel();
        table.values.push_back(unpack(table.sum_type(), bytes).view(sizes));
      }
    }

    ControlPlane& plane_;
    Totals totals_;
  };

  std::vector<at::Tensor> parameters_;
  Gradients gradients_;
  Buffer* buffer_ = nullptr;
};

}  // namespace limber
