#pragma once

#include <gmock/gmock.h>

#include <limber/limber.hpp>

#include "cuda/context.hpp"
#include "limber/runtime/internal/adapter.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "support/backend.hpp"
#include "support/cluster.hpp"

namespace limber::test {

using testing::HasSubstr;
using Trainer = std::function<void(Job&)>;
using Hook = std::function<void(Step&, Gradients&)>;
using Values = std::vector<float>;

/// Launches ranks, each a fork, one launch after another on one job directory. The test's own
/// process never loads CUDA.
class GpuTest : public testing::Test {
 protected:
  explicit GpuTest(Backend backend = Backend::kStandIn) : backend_(backend) {}
  void SetUp() override;

  /// `main` is given its rank, and returns its exit code.
  Cluster start(int replicas, const std::function<int(int)>& main, Environment environment = {});
  Cluster start_model(int replicas, const Hook& before_reduce, const Environment& environment = {});
  testing::AssertionResult launch(int replicas, int status, const Trainer& trainer,
                                  const Environment& environment = {});

  [[nodiscard]] std::filesystem::path directory() const { return scratch / job_name; }
  [[nodiscard]] JobRecord saved() const { return read_job_record(directory()); }

  Scratch scratch;
  std::string job_name = "job";
  std::string output;  ///< Of the last launch().

 private:
  Backend backend_;
  int gpus_ = 0;
};

/// A trainer's side of the GPU: a stream of its own, and work to put in it.
class Worker {
 public:
  explicit Worker(Job& job);

  [[nodiscard]] CUstream stream() const { return stream_.get(); }
  [[nodiscard]] cuda::Memory allocate(std::size_t bytes) const { return context_->allocate(bytes); }
  [[nodiscard]] Gradients gradients(std::size_t size, ElementType element = ElementType::kFloat32);

  /// These two only queue their work, as a backward pass does.
  void write(void* device, const Values& values, ElementType element = ElementType::kFloat32);
  void keep_busy(Seconds time);
  Values read(void* device, std::size_t size, ElementType element = ElementType::kFloat32);

 private:
  Job& job_;
  std::shared_ptr<cuda::Context> context_;
  cuda::Stream stream_;
  std::vector<cuda::Memory> sources_;
};

inline constexpr int kModelSteps = 8;
/// Trains weights that live on the GPU, in steps of 12 samples and micro-batches of at most 2.
/// Every rank checks them against the same sums on the host, and prints "weights: …" exactly.
void train_model(Job& job, const Hook& before_reduce = {});

}  // namespace limber::test
