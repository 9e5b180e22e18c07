#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "forward_changes.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/torch.hpp"
#include "model_gradients.hpp"
#include "optimizer_state.hpp"
#include "training_flags.hpp"

namespace limber {
namespace {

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
      : runtime_(job),
        name_(name),
        module_(job, module, optimizer),
        device_(device_of(job, name, module_)),
        driver_(job, name, optimizer),
        optimizer_({job, device_}, name, module_, driver_, options.scheduler),
        flags_(job, module, module_),
        gradients_(job, name, module_, driver_, options, device_),
        overlaps_(options.overlap.value_or(
            device_.is_cuda() || reduction_thread_pays(runtime_.plane(), at::get_num_threads()))),
        saved_module_(track(job, name, module_)),
        saved_optimizer_(track(job, name + ".optimizer", optimizer_)),
        // One rank's micro-batch may be too small for batch norm's training mode.
        saved_flags_(track(job, name + ".frozen", flags_, {.optional = true, .may_differ = true})) {
    optimizer_.end_construction();
    if (!job.resumed() || !saved_flags_.restored()) flags_.forget_loaded();
    forward_changes_ = share_forward_changes(job, name, module_, options.merge, device_);
    gradients_.lay_out();
  }

  // The module may outlive the job, whose memory the views are in.
  ~Impl() override { driver_.clear_gradients(); }

  bool backward(Step& step, const at::Tensor& loss) {
    prepare();
    stage_ = Stage::kInBackward;
    std::optional<Buckets::Overlap> overlap;
    if (overlaps_ && step.is_last()) overlap.emplace(gradients_.buckets(), step_->weight());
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
      model->gradients_.collect(gradients);
      model->stage_ = Stage::kCollected;
    }
    if (!step.reduce(gradients)) return false;
    for (Impl* model : models) {
      model->gradients_.publish(model->step_->weight() > 0);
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
    optimizer_.require_whole();
    gradients_.prepare(*step_);
  }

  void update() {
    if (stage_ != Stage::kReduced || runtime_.phase() != Phase::kUpdating) {
      throw UsageError(
          fmt::format("model \"{}\" takes one update, after its backward or reduce has returned "
                      "true and before the step commits",
                      name_));
    }
    stage_ = Stage::kIdle;
    optimizer_.before_update();
    driver_.step(step_->scaling(), /*fuse=*/device_.is_cuda());
    optimizer_.check_savable();
    at::autocast::clear_cache();  // its copies of the weights are stale
  }

 private:
  enum class Stage { kIdle, kComputing, kInBackward, kCollected, kReduced };

  template <class State>
  Tracked track(Job& job, const std::string& name, State& state, TrackOptions options = {}) {
    return job.track(
        name,
        [this, &state](std::ostream& out) {
          optimizer_.catch_up();
          state.save(out);
        },
        [this, &state](std::istream& in) {
          optimizer_.catch_up();
          state.load(in);
        },
        options);
  }

  void seed_generators(std::uint64_t seed) const {
    seed_generator(at::kCPU, seed);
    if (device_.is_cuda()) seed_generator(device_, seed);
  }

  void enter_loop() override {
    optimizer_.enter_loop();
    flags_.end_set_up();
  }

  void begin_micro_batch(StepView step) override {
    step_ = step;
    stage_ = Stage::kComputing;
    if (step.is_first()) {
      enter_loop();  // for a model that was made between two steps of a pass
      flags_.begin_step(step.number());
    }
    driver_.clear_gradients();
    at::autocast::clear_cache();
    seed_generators(step.seed());
  }

  // Unreduced gradients differ between ranks, and so would an update that is clipped by their norm.
  void end_micro_batch(StepView /*step*/) override {
    if (stage_ != Stage::kCollected) driver_.clear_gradients();
    gradients_.drop_those_of_no_model();
    stage_ = Stage::kIdle;
  }

  bool reduce(StepView step) override {
    seed_generators(step.update_seed());
    return true;
  }

  void accept_step() override {}
  void roll_back() override { stage_ = Stage::kIdle; }

  JobView runtime_;
  std::string name_;
  ModuleState module_;
  at::Device device_;
  OptimizerDriver driver_;
  OptimizerState optimizer_;
  TrainingFlags flags_;
  ModelGradients gradients_;
  bool overlaps_;
  Tracked saved_module_;
  Tracked saved_optimizer_;
  Tracked saved_flags_;
  std::vector<std::shared_ptr<StepCompanion>> forward_changes_;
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
  std::string merge;
  for (const auto& [tensor, rule] : options.merge) {
    merge += fmt::format("{{\"{}\", {}}}", tensor, static_cast<int>(rule));
  }
  runtime.require_same_on_all_ranks(
      "TorchOptions", {{"bucket_bytes", std::to_string(options.bucket_bytes)},
                       {"precondition_noise", options.precondition_noise ? "true" : "false"},
                       {"merge", "{" + merge + "}"}});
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
