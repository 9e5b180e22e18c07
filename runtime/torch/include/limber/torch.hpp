#pragma once

// The LibTorch adapter: CMake target limber::torch. Include LibTorch's own headers beside it.

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "limber/limber.hpp"

namespace at {
class Tensor;
}
namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace limber {

/// How the changes that a step's forward passes make to a tensor become one, element by element.
enum class Merge {
  kMean,       ///< Their mean, weighted by samples: for running statistics.
  kSum,        ///< Their sum: for a counter.
  kMin,        ///< The least value.
  kMax,        ///< The greatest value.
  kFirstRank,  ///< What the first rank's micro-batches make of it, one after another: for a queue.
  kAnyRank,    ///< The same, from the first rank that changed the element: for a bank of samples.
};

struct TorchOptions {
  /// Its count of steps is then saved with the optimizer. It must outlive the TorchModel.
  torch::optim::LRScheduler* scheduler = nullptr;
  /// A bucket of gradients is closed once it holds this much. On a GPU, the default means 32 MiB.
  std::size_t bucket_bytes = std::size_t{4} << 20;
  /// Whether buckets are reduced while backward still runs. Unset, it is on for a GPU, across
  /// nodes, and on a node with a spare core for each rank. It never changes the result.
  std::optional<bool> overlap;
  /// Measures gradient noise as Adam, AdamW and RMSprop see it: divided by the second moment.
  bool precondition_noise = true;
  /// For buffers that are not averages, and parameters that the forward pass changes, by their
  /// names in the module. Other buffers get kMean, and an embedding with `max_norm` kAnyRank.
  std::vector<std::pair<std::string, Merge>> merge{};
};

/// Makes a module and its optimizer data-parallel and elastic. Any optimizer will do whose step
/// needs no closure.
///
/// Before each micro-batch of any loader it clears the gradients and seeds LibTorch's generator
/// from `step.seed()`. After each step's reduction, that generator and the module's buffers are
/// equal on all ranks.
class TorchModel {
 public:
  /// Collective. Restores both from the checkpoint, or from rank 0 in a fresh job, as the states
  /// `name`, `name.optimizer` and `name.frozen`. Both must outlive it, and the module must be on
  /// its device.
  TorchModel(Job& job, const std::string& name, torch::nn::Module& module,
             torch::optim::Optimizer& optimizer, const TorchOptions& options = {});
  TorchModel(TorchModel&&) noexcept = default;
  TorchModel& operator=(TorchModel&&) noexcept = default;

  /// Collective. `loss.backward()` and reduce() in one, which lets them overlap. `loss` is the
  /// micro-batch's mean. If it throws, the step cannot go on: let the exception leave the loop.
  [[nodiscard]] bool backward(Step& step, const at::Tensor& loss);

  /// Collective. The micro-batch's `step.reduce`, after backward passes of your own, with any other
  /// models that the step updates. True means that each parameter's grad() is the global batch's
  /// mean, or undefined if no rank used the parameter: clip them if you wish, then call update().
  template <std::same_as<TorchModel>... More>
  [[nodiscard]] bool reduce(Step& step, More&... more) {
    return reduce_together(step, std::array{this, &more...});
  }

  /// `optimizer.step()`, with each learning rate multiplied by `step.lr_factor()` meanwhile. Under
  /// `scaling::adam()` it also scales the moments and the decoupled weight decay.
  void update(const Step& step);

 private:
  static bool reduce_together(Step& step, std::span<TorchModel* const> models);

  class Impl;
  std::shared_ptr<Impl> impl_;
};

/// Gives the module's name for a tensor of a file, or nothing to skip that tensor.
using TensorRenamer = std::function<std::optional<std::string>(const std::string& name_in_file)>;

/// Sets every parameter and buffer from a safetensors file, on any device. A tied tensor may be
/// under any of its names, and floating types are converted to the module's. A bad file, or a
/// missing, extra or misshapen tensor, is a UsageError that leaves the module unchanged.
/// Call it before making the TorchModel, whose checkpoint must have the last word.
void load_safetensors(torch::nn::Module& module, const std::filesystem::path& path,
                      const TensorRenamer& rename = {});

/// Writes every parameter and buffer, a tied one under its first name only. It replaces the file
/// atomically, and is not collective: one rank is enough.
void save_safetensors(const torch::nn::Module& module, const std::filesystem::path& path);

namespace detail {
void seed_torch_on_host(std::uint64_t seed);
}

/// A torch::data dataset as a limber::Dataset, whose batch is what get_batch returns. Random
/// transforms are seeded from the pass and the batch's first sample, unless prefetch threads run
/// them. Those threads share the one Source. Make it on the training thread.
template <class Source>
class TorchDataset {
 public:
  static_assert(!Source::is_stateful, "a stateful dataset has no indices; use a StepDriver");

  explicit TorchDataset(Source source) : source_(std::move(source)) {
    if (!source_.size()) throw UsageError("a TorchDataset needs a dataset whose size is known");
  }

  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(*source_.size()); }

  auto fetch(const FetchRequest& request) {
    // LibTorch has one generator for all threads, and the training thread's dropout depends on it.
    if (std::this_thread::get_id() == trainer_ && !request.seeds.empty()) {
      detail::seed_torch_on_host(request.seeds.front());
    }
    return source_.get_batch(
        std::vector<std::size_t>(request.indices.begin(), request.indices.end()));
  }

 private:
  Source source_;
  std::thread::id trainer_ = std::this_thread::get_id();
};

}  // namespace limber
