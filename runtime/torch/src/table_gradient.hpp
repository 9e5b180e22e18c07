#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/COW.h>
#include <torch/library.h>

#include <cmath>
#include <cstring>

#include "tensors.hpp"

namespace limber {

/// The gradient of a table on the host, as a dense tensor whose few rows that are not zero are
/// known. The trainer may do anything with it, while the update visits only those rows.
///
/// Its storage is copy-on-write with no other owner, which LibTorch ends without a copy as soon as
/// anything asks for a pointer to write through. That pointer may be kept, so from then on the rows
/// are searched for. The results are the same either way, so ranks need not agree on it.
class TableGradient final : public c10::BackendMeta {
 public:
  explicit TableGradient(const at::Tensor& table)
      : dense_(at::zeros(table.sizes(), table.scalar_type())._lazy_clone()),
        rows_(at::empty({0}, at::kLong)) {
    static const torch::Library others = pass_others_through();
    static const torch::Library clipping = clip_by_rows();
  }

  /// Takes a coalesced gradient's values. Earlier results are views of the same memory.
  at::Tensor fill(const at::Tensor& sparse) {
    if (is_written()) {
      dense_.zero_();
    } else {
      for (const std::int64_t row : known_rows()) std::memset(start_of(row), 0, row_bytes());
    }
    rows_ = sparse._indices()[0].contiguous();
    put(sparse._values());
    at::Tensor whole = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(dense_.storage()), dense_.key_set().add(kKey), dense_.dtype());
    whole.unsafeGetTensorImpl()->set_sizes_contiguous(dense_.sizes());
    whole.unsafeGetTensorImpl()->set_backend_meta(
        c10::intrusive_ptr<BackendMeta>::reclaim_copy(this));
    return whole;
  }

  /// Of any dense gradient on the host, though quickly only of what fill() returned.
  static at::Tensor to_sparse(const at::Tensor& gradient) {
    const TableGradient* table = behind(gradient);
    at::Tensor rows = table == nullptr ? at::Tensor() : table->rows_;
    if (table == nullptr || table->is_written()) {
      const at::Tensor used = gradient.ne(0).unsqueeze(-1).flatten(1).any(1);
      if (rows.defined()) used.index_fill_(0, rows, true);
      rows = used.nonzero().flatten();
    }
    return at::_sparse_coo_tensor_unsafe(rows.unsqueeze(0), gradient.index_select(0, rows),
                                         gradient.sizes(), gradient.options().layout(at::kSparse),
                                         /*is_coalesced=*/true);
  }

 private:
  // LibTorch has no kernels of its own under this key.
  static constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

  static torch::Library pass_others_through() {
    torch::Library library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    library.fallback(torch::CppFunction::makeFallthrough());
    return library;
  }

  // What clip_grad_norm_ calls.
  static torch::Library clip_by_rows() {
    torch::Library library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    library.impl("norm.Scalar", &norm).impl("mul_.Tensor", &scale);
    return library;
  }

  static at::Tensor norm(const at::Tensor& self, const at::Scalar& order) {
    const c10::impl::ExcludeDispatchKeyGuard below(kKey);
    if (behind(self) == nullptr || order.toDouble() <= 0) return self.norm(order);
    const at::Tensor values = to_sparse(self)._values();
    return (values.numel() > 0 ? values : self).norm(order);
  }

  static at::Tensor& scale(at::Tensor& self, const at::Tensor& factor) {
    const c10::impl::ExcludeDispatchKeyGuard below(kKey);
    TableGradient* table = behind(self);
    if (table == nullptr || table->is_written() || factor.dim() > 0 || factor.requires_grad() ||
        !std::isfinite(factor.item<float>())) {
      return self.mul_(factor);
    }
    table->put(self.index_select(0, table->rows_).mul_(factor));
    return self;
  }

  // Null unless the tensor is the whole of one, as its data() is too.
  static TableGradient* behind(const at::Tensor& tensor) {
    auto* table = dynamic_cast<TableGradient*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
    return table != nullptr && !tensor.requires_grad() && table->dense_.is_set_to(tensor) ? table
                                                                                          : nullptr;
  }

  [[nodiscard]] bool is_written() const {
    return !c10::impl::cow::is_cow_data_ptr(dense_.storage().data_ptr());
  }

  [[nodiscard]] std::span<const std::int64_t> known_rows() const {
    return {rows_.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(rows_.numel())};
  }

  [[nodiscard]] std::size_t row_bytes() const { return dense_.nbytes() / dense_.size(0); }

  // Writing through it does not count as the trainer's.
  [[nodiscard]] char* start_of(std::int64_t row) const {
    return static_cast<char*>(const_cast<void*>(dense_.const_data_ptr())) + row * row_bytes();
  }

  void put(const at::Tensor& values) {
    const at::Tensor packed = values.to(dense_.scalar_type()).contiguous();
    const auto* next = static_cast<const char*>(packed.const_data_ptr());
    for (const std::int64_t row : known_rows()) {
      std::memcpy(start_of(row), std::exchange(next, next + row_bytes()), row_bytes());
    }
  }

  at::Tensor dense_;
  at::Tensor rows_;
};

}  // namespace limber
