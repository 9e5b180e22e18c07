// The real libraries and the programs, as far as they go without a GPU.

#include <dlfcn.h>

#include "cuda/nccl_api.hpp"
#include "fixture.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

TEST(Libraries, TheToolkitsDriverStubHasEveryCall) {
  LIMBER_NEEDS(std::filesystem::exists(LIMBER_DRIVER_STUB),
               "the CUDA toolkit's stub of the driver");
  Process process(
      [] {
        EXPECT_NE(dlopen(LIMBER_DRIVER_STUB, RTLD_NOW), nullptr);
        return run([](Job& job) { select_gpu(job); });
      },
      {{"CUDA_VISIBLE_DEVICES", ""}});
  EXPECT_EQ(process.wait(), exit_code::kBadUsage);
  EXPECT_THAT(process.err(), HasSubstr("CUDA cannot start"));
}

TEST(Libraries, NcclHasEveryCall) {
  constexpr int kAbsent = 3;
  Process process(
      [] {
        if (dlopen("libnccl.so.2", RTLD_LAZY) == nullptr) return kAbsent;
        EXPECT_THAT(cuda::NcclApi().ncclGetErrorString(ncclInProgress), HasSubstr("in progress"));
        return 0;
      },
      {});
  LIMBER_NEEDS(process.wait() != kAbsent, "libnccl.so.2 on the loader's path");
  EXPECT_EQ(process.wait(), 0) << process.out() << process.err();
}

class Example : public GpuTest {
 protected:
  Example() : GpuTest(Backend::kDevice) {}
};

TEST_F(Example, LearnsWithCublasOnDevice) {
  LIMBER_NEEDS(std::filesystem::exists(program("cublas_regression")), "the examples, and cuBLAS");
  const Outcome outcome =
      run_command({program("cublas_regression")}, {{"LIMBER_DIR", directory()}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::string label = "largest error ";
  ASSERT_THAT(outcome.out, HasSubstr(label));
  EXPECT_LT(std::stod(outcome.out.substr(outcome.out.rfind(label) + label.size())), 1e-3);
}

TEST(Benchmarks, RunOnTheStandIn) {
  LIMBER_NEEDS(std::filesystem::exists(program("gpu_bench")), "LIMBER_BUILD_BENCHMARKS=ON");
  for (const auto& [name, replicas] : {std::pair("gpu_bench", 2), std::pair("pass_bench", 1)}) {
    const Scratch scratch;
    Cluster cluster(replicas, scratch / "job", {program(name), "--tiny"},
                    gpu_environment(scratch, {{"LD_LIBRARY_PATH", stand_in_folder()}}));
    ASSERT_TRUE(cluster.all_exit_with(0));
    EXPECT_THAT(cluster[0].out(), HasSubstr("{\"ratio\": "));
  }
}

}  // namespace
}  // namespace limber::test
