#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>

namespace limber {

/// A sparse tensor that is changed through its data(), as a dense one is. LibTorch's own would
/// lose the change, since an operation gives the alias new values; and that is how
/// clip_grad_norm_ scales a gradient. Here an alias hands its values back as it ends.
class WriteThroughSparse final : public at::SparseTensorImpl {
 public:
  static at::Tensor of(const at::Tensor& sparse) {
    return at::Tensor(c10::make_intrusive<WriteThroughSparse>(sparse.getIntrusivePtr()));
  }

  explicit WriteThroughSparse(const c10::intrusive_ptr<TensorImpl>& source)
      : SparseTensorImpl(source->key_set(), source->dtype()) {
    SparseTensorImpl::shallow_copy_from(source);
  }
  WriteThroughSparse(const WriteThroughSparse&) = delete;
  WriteThroughSparse& operator=(const WriteThroughSparse&) = delete;
  ~WriteThroughSparse() override { hand_back(); }

  void release_resources() override {
    hand_back();
    SparseTensorImpl::release_resources();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool /*may_change*/) const override {
    auto self =
        c10::intrusive_ptr<WriteThroughSparse>::reclaim_copy(const_cast<WriteThroughSparse*>(this));
    auto alias = c10::make_intrusive<WriteThroughSparse>(self);
    if (!alias->is_inference()) alias->set_version_counter(version);
    alias->lent_ = values();
    alias->origin_ = std::move(self);
    return alias;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

 private:
  void hand_back() {
    const auto origin = std::move(origin_);
    if (!origin || values().is_same(lent_) || sizes() != origin->sizes() ||
        sparse_dim() != origin->sparse_dim()) {
      return;
    }
    origin->set_indices_and_values_unsafe(indices(), values());
    origin->set_coalesced(coalesced());
  }

  c10::intrusive_ptr<WriteThroughSparse> origin_;
  at::Tensor lent_;
};

}  // namespace limber
