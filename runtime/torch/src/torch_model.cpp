#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

#include "buckets.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/torch.hpp"
#include "preconditioner.hpp"
#include "saved_state.hpp"
#include "shared_buffers.hpp"

// Its header would bring in all of ATen.
namespace at::autocast {
TORCH_API void clear_cache();
}

namespace limber {
namespace {

// Each call of NCCL is dear.
constexpr std::size_t kGpuBucketBytes = std::size_t{32} << 20;

void seed_generator(at::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  // The alias shares a GPU generator's state. Seeding the generator itself would also make cuDNN
  // rebuild its RNN dropout state in every micro-batch.
  (device.is_cuda() ? generator.graphsafe_get_state() : generator).set_current_seed(seed);
}

// The host or this rank's GPU.
at::Device device_of(Job& job, const std::string& name, const ModuleState& module) {
  const auto tensors = module.tensors();
  if (tensors.empty() || tensors.front().second.is_cpu()) return at::kCPU;
  const at::Device device = tensors.front().second.device();
  const std::string field = fmt::format("the device of model \"{}\"", name);
  require(device.is_cuda(), field, device.str(), "be the CPU or a CUDA device");
  const int own = select_gpu(job);
  require(device.index() == own, field, device.str(),
          fmt::format("be cuda:{}, which select_gpu returns on this rank", own));
  return device;
}

}  // namespace

class TorchModel::Impl final : public StepCompanion {
 public:
  Impl(Job& job, const std::string& name, torch::nn::Module& module,
       torch::optim::Optimizer& optimizer, const TorchOptions& options)
      : job_(job),
        runtime_(job),
        name_(name),
        module_(job, module, optimizer),
        optimizer_(job, optimizer, options.scheduler),
        parameters_(module_.parameters()),
        device_(device_of(job, name, module_)),
        bucket_bytes_(device_.is_cuda() && options.bucket_bytes == TorchOptions().bucket_bytes
                          ? kGpuBucketBytes
                          : options.bucket_bytes),
        overlaps_(options.overlap.value_or(
            device_.is_cuda() || reduction_thread_pays(runtime_.plane(), at::get_num_threads()))),
        preconditions_(options.precondition_noise && optimizer_.has_second_moment()),
        saved_module_(job.track(name, module_)),
        saved_optimizer_(job.track(name + ".optimizer", optimizer_)) {
    for (std::size_t place = 0; place < parameters_.size(); ++place) {
      places_.emplace(parameters_[place].unsafeGetTensorImpl(), place);
    }
    if (const auto buffers = module_.buffers(); !buffers.empty()) {
      buffers_.emplace(job, buffers, device_);
    }
    lay_out_gradients();
  }

  // The module may outlive the job, whose memory the views are in.
  ~Impl() override { optimizer_.clear_gradients(); }

  bool backward(Step& step, const at::Tensor& loss) {
    prepare();
    stage_ = Stage::kInBackward;
    std::optional<Buckets::Overlap> overlap;
    if (overlaps_ && step.is_last()) overlap.emplace(*buckets_, step_->weight());
    try {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      loss.backward();
    } catch (const GroupFailure&) {
      runtime_.plane().raise();  // it was met on autograd's thread for the GPU, which may not save
    }
    return reduce(step, std::array{this});
  }

  // The models have been prepared.
  static bool reduce(Step& step, std::span<Impl* const> models) {
    std::vector<Gradients*> gradients;
    for (Impl* model : models) {
      model->buckets_->collect(gradients);
      model->stage_ = Stage::kCollected;
    }
    if (!step.reduce(gradients)) return false;
    for (Impl* model : models) {
      model->buckets_->publish(model->step_->weight() > 0);
      model->stage_ = Stage::kReduced;
    }
    return true;
  }

  // Once for each micro-batch that reduces this model, before any of its buckets starts.
  void prepare() {
    runtime_.check_alive();
    // Its early buckets may have been reduced, which used up what was accumulated in them.
    if (stage_ == Stage::kInBackward) {
      throw UsageError(fmt::format(
          "model \"{}\" cannot go on with step {}, whose backward pass threw; leave the loop",
          name_, step_->number()));
    }
    if (stage_ != Stage::kComputing || runtime_.phase() != Phase::kComputing) {
      throw UsageError(fmt::format(
          "model \"{}\" takes one backward or reduce for each micro-batch of a training loop; for "
          "several losses, call backward on all but the last yourself",
          name_));
    }
    if (device_.is_cuda()) {
      const c10::impl::VirtualGuardImpl cuda(device_.type());
      const c10::Stream stream = cuda.getStream(device_);
      require(stream == cuda.getDefaultStream(device_), "the current CUDA stream", stream.id(),
              "be the default stream");
    }
    if (!step_->is_first()) {
      if (buckets_ && buckets_->holds_exactly(trainable())) return;
      throw UsageError(fmt::format(
          "the parameters of model \"{}\" that require a gradient changed within step {}", name_,
          step_->number()));
    }
    lay_out_gradients();
    if (!buckets_) {
      throw UsageError(fmt::format("no parameter of model \"{}\" requires a gradient", name_));
    }
    if (!preconditioner_) return;
    // A step in one piece says nothing about the noise.
    step_->pieces() > 1 ? preconditioner_->apply(optimizer_.second_moments())
                        : preconditioner_->suspend();
  }

  void update() {
    if (stage_ != Stage::kReduced || runtime_.phase() != Phase::kUpdating) {
      throw UsageError(
          fmt::format("model \"{}\" takes one update, after its backward or reduce has returned "
                      "true and before the step commits",
                      name_));
    }
    stage_ = Stage::kIdle;
    optimizer_.step(step_->scaling(), /*fuse=*/device_.is_cuda());
    at::autocast::clear_cache();  // its copies of the weights are stale
  }

 private:
  enum class Stage { kIdle, kComputing, kInBackward, kCollected, kReduced };

  // In the module's order. An optimizer's groups, such as those with and without weight decay, say
  // nothing about when a backward pass reaches a parameter.
  std::vector<at::Tensor> trainable() const {
    std::vector<at::Tensor> parameters = optimizer_.trainable();
    std::ranges::stable_sort(parameters, {}, [this](const at::Tensor& parameter) {
      const auto found = places_.find(parameter.unsafeGetTensorImpl());
      return found == places_.end() ? parameters_.size() : found->second;
    });
    return parameters;
  }

  // The layout follows from the trainable parameters alone, so a restart arrives at the same one.
  void lay_out_gradients() {
    std::vector<at::Tensor> parameters = trainable();
    if (buckets_ && buckets_->holds_exactly(parameters)) return;
    preconditioner_.reset();
    buckets_.reset();
    if (parameters.empty()) return;
    for (const auto& [name, tensor] : module_.tensors()) {
      const auto is_it = [&it = tensor](const at::Tensor& other) { return other.is_same(it); };
      if (std::ranges::any_of(parameters, is_it)) check_parameter(name, tensor);
    }
    buckets_.emplace(job_, std::move(parameters), bucket_bytes_);
    if (preconditions_) preconditioner_.emplace(*buckets_, device_);
  }

  void check_parameter(const std::string& name, const at::Tensor& parameter) const {
    const std::string field = fmt::format("{} of model \"{}\"", name, name_);
    const at::ScalarType type = parameter.scalar_type();
    require(parameter.device() == device_, field, "on " + parameter.device().str(),
            "be on " + device_.str());
    require(type == at::kFloat || (type == at::kBFloat16 && device_.is_cuda()), field,
            describe(parameter), "be Float, or BFloat16 on a GPU");
    require(!Buckets::is_taken(parameter), field, "trained by another TorchModel",
            "belong to one optimizer");
  }

  void seed_generators(std::uint64_t seed) const {
    seed_generator(at::kCPU, seed);
    if (device_.is_cuda()) seed_generator(device_, seed);
  }

  // They differ between ranks, and so would an update that is clipped by their norm.
  void drop_unreduced_gradients() const {
    if (stage_ != Stage::kCollected) optimizer_.clear_gradients();
    for (const at::Tensor& parameter : parameters_) {
      if (!Buckets::is_taken(parameter)) parameter.mutable_grad().reset();
    }
  }

  void begin_micro_batch(StepView step) override {
    step_ = step;
    stage_ = Stage::kComputing;
    optimizer_.clear_gradients();
    at::autocast::clear_cache();
    seed_generators(step.seed());
    if (buffers_) buffers_->begin_micro_batch();
  }

  void end_micro_batch(StepView step) override {
    drop_unreduced_gradients();
    stage_ = Stage::kIdle;
    if (buffers_) buffers_->end_micro_batch(step.weight(), step.is_last());
  }

  bool reduce(StepView step) override {
    seed_generators(step.update_seed());
    return !buffers_ || buffers_->reduce(step.weight());
  }

  void accept_step() override {
    if (buffers_) buffers_->accept_step();
  }

  void roll_back() override {
    stage_ = Stage::kIdle;
    if (buffers_) buffers_->roll_back();
  }

  Job& job_;
  JobView runtime_;
  std::string name_;
  ModuleState module_;
  OptimizerState optimizer_;
  std::vector<at::Tensor> parameters_;
  std::unordered_map<const void*, std::size_t> places_;  // of each among those
  at::Device device_;
  std::size_t bucket_bytes_;
  bool overlaps_;
  bool preconditions_;
  Tracked saved_module_;
  Tracked saved_optimizer_;
  std::optional<SharedBuffers> buffers_;
  std::optional<Buckets> buckets_;
  std::optional<Preconditioner> preconditioner_;
  std::optional<StepView> step_;  // of the latest micro-batch
  Stage stage_ = Stage::kIdle;
};

TorchModel::TorchModel(Job& job, const std::string& name, torch::nn::Module& module,
                       torch::optim::Optimizer& optimizer, const TorchOptions& options) {
  const JobView runtime(job);
  runtime.check_alive();
  if (runtime.phase() != Phase::kBetweenSteps) {
    throw UsageError(fmt::format("model \"{}\" was made inside a training step", name));
  }
  require(options.bucket_bytes >= 1, "TorchOptions::bucket_bytes", options.bucket_bytes,
          "be at least 1");
  runtime.require_same_on_all_ranks(
      "TorchOptions", {{"bucket_bytes", std::to_string(options.bucket_bytes)},
                       {"precondition_noise", options.precondition_noise ? "true" : "false"}});
  impl_ = std::make_shared<Impl>(job, name, module, optimizer, options);
  runtime.add(impl_);
}

bool TorchModel::backward(Step& step, const at::Tensor& loss) {
  return impl_->backward(step, loss);
}

bool TorchModel::reduce_together(Step& step, std::span<TorchModel* const> models) {
  std::vector<Impl*> prepared;
  for (TorchModel* model : models) prepared.emplace_back(model->impl_.get())->prepare();
  return Impl::reduce(step, prepared);
}

void TorchModel::update(const Step& /*step*/) {
  impl_->update();
}

void detail::seed_torch_on_host(std::uint64_t seed) {
  seed_generator(at::kCPU, seed);
}

}  // namespace limber
