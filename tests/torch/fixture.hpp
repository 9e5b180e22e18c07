#pragma once

#include <dlfcn.h>

#include "cluster/fixtures.hpp"
#include "cluster/hosts.hpp"
#include "limber/torch.hpp"
#include "models.hpp"
#include "support/backend.hpp"

namespace limber::test {

using Trainer = std::function<void(Job&)>;

/// Launches ranks, each a fork with `device` set. The test's own process never calls LibTorch.
class TorchTest : public ClusterTest {
 protected:
  explicit TorchTest(Backend backend) : backend_(backend) {}

  void SetUp() override {
    LIMBER_NEEDS(backend_ != Backend::kStandIn || exists(torch_stand_in()),
                 "the CUDA toolkit, and a LibTorch without CUDA");
    if (backend_ != Backend::kDevice) return;
    gpus_ = Process([] { return int{at::detail::getCUDAHooks().deviceCount()}; }, {}).wait();
    if (gpus_ == 0) GTEST_SKIP() << "this LibTorch has no CUDA, or this machine no GPU";
  }

  /// With `hosts`, the last rank is on a node of its own.
  Cluster start(int replicas, const Trainer& trainer, const Hosts* hosts = nullptr) {
    const auto main = [&](int rank) {
      if (hosts != nullptr) hosts->enter(rank + 1 == replicas ? 1 : 0);
      enter_backend(backend_, rank, replicas, gpus_);
      if (backend_ == Backend::kStandIn && dlopen(torch_stand_in().c_str(), RTLD_NOW) == nullptr) {
        throw Error(dlerror());
      }
      torch::set_num_threads(1);
      torch::manual_seed(rank);  // it is random by default
      at::globalContext().setAllowTF32CuDNN(false);
      at::globalContext().setDeterministicCuDNN(true);
      return run([&](Job& job) {
        EXPECT_EQ(job.group().num_nodes(), hosts == nullptr ? 1 : 2);
        if (backend_ != Backend::kCpu) {
          device = {at::kCUDA, static_cast<at::DeviceIndex>(select_gpu(job))};
        }
        trainer(job);
      });
    };
    return {replicas, directory, main, gpu_environment(scratch, settings)};
  }

  /// Runs the job to its end, returns what rank 0 printed, and clears the directory.
  std::string finish(int replicas, const Trainer& trainer, const Hosts* hosts = nullptr) {
    Cluster job = start(replicas, trainer, hosts);
    EXPECT_TRUE(job.all_exit_with(0));
    std::filesystem::remove_all(directory);
    return job[0].out();
  }

  [[nodiscard]] Backend backend() const { return backend_; }

  Environment settings;

 private:
  static std::filesystem::path torch_stand_in() { return stand_in_folder() / "libtorch_cuda.so.0"; }

  Backend backend_;
  int gpus_ = 0;
};

struct Torch : TorchTest, testing::WithParamInterface<Backend> {
  Torch() : TorchTest(GetParam()) {}
};

struct TorchGpu : Torch {};

struct TorchCpu : TorchTest {
  TorchCpu() : TorchTest(Backend::kCpu) {}
};

struct TorchStandIn : TorchTest {
  TorchStandIn() : TorchTest(Backend::kStandIn) {}
};

}  // namespace limber::test
