#pragma once

#include <optional>
#include <unordered_map>

#include "buckets.hpp"
#include "limber/base/internal/check.hpp"
#include "optimizer_driver.hpp"
#include "saved_state.hpp"
#include "sparse_gradients.hpp"

namespace limber {

/// The gradients of whichever parameters a model trains at the time. The layout follows from those
/// and from their saved GradientForm alone, so a restart arrives at the same one.
class ModelGradients {
 public:
  ModelGradients(Job& job, std::string model, const ModuleState& module, OptimizerDriver& driver,
                 const TorchOptions& options, at::Device device)
      : job_(job),
        model_(std::move(model)),
        module_(module),
        driver_(driver),
        parameters_(module.parameters()),
        device_(device),
        bucket_bytes_(device.is_cuda() && options.bucket_bytes == TorchOptions().bucket_bytes
                          ? kGpuBucketBytes
                          : options.bucket_bytes),
        preconditions_(options.precondition_noise && driver.has_second_moment()) {
    for (std::size_t place = 0; place < parameters_.size(); ++place) {
      places_.emplace(parameters_[place].unsafeGetTensorImpl(), place);
    }
    for (const ModuleState::Table& table : module.tables()) {
      if (table.sparse) driver.set_form(table.weight, GradientForm::kSparse);
    }
  }

  /// Collective.
  void lay_out() {
    Trainable wanted = trainable();
    if (holds_exactly(wanted)) return;
    preconditioner_.reset();
    buckets_.reset();
    sparse_.reset();
    if (wanted.dense.empty() && wanted.sparse.empty()) return;
    Sieve others;
    for (const auto& list : {wanted.dense, wanted.sparse}) {
      for (const at::Tensor& parameter : list) others.admits(parameter);
    }
    for (const auto& [name, tensor] : module_.tensors()) {
      if (!others.admits(tensor)) check_parameter(name, tensor);
    }
    buckets_.emplace(job_, std::move(wanted.dense), bucket_bytes_);
    if (!wanted.sparse.empty()) sparse_.emplace(job_, std::move(wanted.sparse));
    if (preconditions_) preconditioner_.emplace(*buckets_, device_);
  }

  /// Collective. For each micro-batch, before any of its buckets starts.
  void prepare(StepView step) {
    if (!step.is_first()) {
      if (holds_exactly(trainable())) return;
      throw UsageError(fmt::format(
          "the parameters of model \"{}\" that require a gradient changed within step {}", model_,
          step.number()));
    }
    lay_out();
    if (!buckets_) {
      throw UsageError(fmt::format("no parameter of model \"{}\" requires a gradient", model_));
    }
    if (!preconditioner_) return;
    // A step in one piece says nothing about the noise.
    step.pieces() > 1 ? preconditioner_->apply(driver_.second_moments())
                      : preconditioner_->suspend();
  }

  /// Once prepared.
  [[nodiscard]] Buckets& buckets() { return *buckets_; }

  /// Completes the micro-batch, and appends what is to be reduced to `list`.
  void collect(std::vector<Gradients*>& list) {
    buckets_->collect(list);
    if (sparse_) list.push_back(&sparse_->gradients());
  }

  /// After the reduction, from which all ranks learn alike which gradients are sparse.
  void publish(bool counted) {
    for (const at::Tensor& parameter : buckets_->publish(counted)) {
      if (driver_.form_of(parameter) == GradientForm::kUnknown) {
        driver_.set_form(parameter, GradientForm::kSparse);
      }
    }
    if (!sparse_) return;
    for (const at::Tensor& parameter : sparse_->publish()) {
      driver_.set_form(parameter, GradientForm::kMixed);
    }
  }

  void drop_those_of_no_model() const {
    for (const at::Tensor& parameter : parameters_) {
      if (!Buckets::is_taken(parameter)) parameter.mutable_grad().reset();
    }
  }

 private:
  using Trainable = OptimizerDriver::Trainable;

  // Each call of NCCL is dear.
  static constexpr std::size_t kGpuBucketBytes = std::size_t{32} << 20;

  // In the module's order. An optimizer's groups, such as those with and without weight decay, say
  // nothing about when a backward pass reaches a parameter.
  [[nodiscard]] Trainable trainable() const {
    Trainable found = driver_.trainable();
    std::ranges::stable_sort(found.dense, {}, [this](const at::Tensor& parameter) {
      const auto place = places_.find(parameter.unsafeGetTensorImpl());
      return place == places_.end() ? parameters_.size() : place->second;
    });
    return found;
  }

  [[nodiscard]] bool holds_exactly(const Trainable& wanted) const {
    return buckets_ && buckets_->holds_exactly(wanted.dense) &&
           (sparse_ ? std::ranges::equal(wanted.sparse, sparse_->parameters(), &at::Tensor::is_same)
                    : wanted.sparse.empty());
  }

  void check_parameter(const std::string& name, const at::Tensor& parameter) const {
    const std::string field = fmt::format("{} of model \"{}\"", name, model_);
    const at::ScalarType type = parameter.scalar_type();
    require(parameter.device() == device_, field, "on " + parameter.device().str(),
            "be on " + device_.str());
    require(type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf,
            field, describe(parameter), "be Float, Double, BFloat16 or Half");
    require(!Buckets::is_taken(parameter), field, "trained by another TorchModel",
            "belong to one optimizer");
  }

  Job& job_;
  std::string model_;
  const ModuleState& module_;
  OptimizerDriver& driver_;
  std::vector<at::Tensor> parameters_;
  std::unordered_map<const void*, std::size_t> places_;  // of each among those
  at::Device device_;
  std::size_t bucket_bytes_;
  bool preconditions_;
  std::optional<Buckets> buckets_;
  std::optional<SparseGradients> sparse_;
  std::optional<Preconditioner> preconditioner_;
};

}  // namespace limber
