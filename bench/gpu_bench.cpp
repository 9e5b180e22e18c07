// usage: gpu_bench [--tiny | --count]
// The time of a plain in-place ncclAllReduce ÷ that of step.reduce, which also weighs, divides and
// takes the norms. Each is timed until the host knows that it has ended. --count prints the GPUs.

#include <limber/limber.hpp>
#include <limits>

#include "cuda/context.hpp"
#include "cuda/nccl_api.hpp"
#include "measure.hpp"

namespace limber::bench {
namespace {

struct Medians {
  double limber, nccl;
};

// NCCL as most programs use it: a blocking communicator.
class PlainNccl {
 public:
  PlainNccl(Job& job, const cuda::Context& context) : context_(context) {
    ncclUniqueId id{};
    if (job.rank() == 0) check(api_.ncclGetUniqueId(&id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    check(api_.ncclCommInitRankConfig(&communicator_, job.replicas(), job.group().broadcast(id),
                                      job.rank(), &config));
  }

  void sum(void* data, std::size_t size, ElementType element) {
    check(api_.ncclAllReduce(data, data, size,
                             element == ElementType::kFloat32 ? ncclFloat32 : ncclBfloat16, ncclSum,
                             communicator_, stream_.get()));
    context_.wait_until([this] { return context_.done(stream_.get()); }, "ncclAllReduce");
  }

  void close() {
    check(api_.ncclCommFinalize(communicator_));
    check(api_.ncclCommDestroy(communicator_));
  }

 private:
  void check(ncclResult_t result) const {
    if (result != ncclSuccess) throw Error(api_.ncclGetErrorString(result));
  }

  cuda::NcclApi api_;
  const cuda::Context& context_;
  cuda::Stream stream_ = context_.make_stream();
  ncclComm_t communicator_ = nullptr;
};

// Both sum zeros, since neither's speed depends on the values.
Medians contest(Job& job, StepDriver& driver, PlainNccl& nccl, std::size_t bytes,
                ElementType element, int rounds) {
  const std::size_t size = bytes / (element == ElementType::kFloat32 ? 4 : 2);
  Gradients gradients(job, size,
                      {.zero_on_advance = false, .element = element, .device = Device::kCuda});
  // A run of rounds each, in which the collective itself keeps the ranks together.
  std::vector<double> limber, plain;
  for (int round = 0; round < rounds; ++round) {
    for (auto& step : driver.micro_batches(driver.begin_step().value())) {
      limber.push_back(seconds_of([&] {
        if (!step.reduce(gradients)) throw Error("the reduction failed");
      }));
    }
  }
  for (int round = 0; round < rounds; ++round) {
    plain.push_back(seconds_of([&] { nccl.sum(gradients.data(), size, element); }));
  }
  const auto slowest = [&](double seconds) {
    return job.group().allreduce(seconds, [](double a, double b) { return std::max(a, b); });
  };
  return {slowest(median(limber)), slowest(median(plain))};
}

void compare(Job& job, bool tiny) {
  if (job.replicas() < 2) throw UsageError("gpu_bench needs at least 2 replicas");
  const auto context =
      std::make_shared<cuda::Context>(cuda::DriverApi(), select_gpu(job), Seconds(300));
  PlainNccl nccl(job, *context);
  StepDriver driver(job, "bench", {.batch_size = 2 * job.replicas() + 1});  // unequal weights

  using Sizes = std::vector<std::pair<std::size_t, int>>;  // in KiB, with the rounds of each
  double worst = std::numeric_limits<double>::infinity();
  job.log("{:>9} {:>10} {:>12} {:>12} {:>14}", "type", "KiB", "Limber µs", "NCCL µs",
          "NCCL ÷ Limber");
  for (const ElementType element : {ElementType::kFloat32, ElementType::kBfloat16}) {
    for (const auto& [kib, rounds] :
         tiny ? Sizes{{4, 3}} : Sizes{{1024, 201}, {16384, 51}, {262144, 11}}) {
      const Medians times = contest(job, driver, nccl, kib * 1024, element, rounds);
      worst = std::min(worst, times.nccl / times.limber);
      job.log("{:>9} {:>10} {:>12.1f} {:>12.1f} {:>14.2f}",
              element == ElementType::kFloat32 ? "float32" : "bfloat16", kib, 1e6 * times.limber,
              1e6 * times.nccl, times.nccl / times.limber);
    }
  }
  nccl.close();
  if (job.rank() == 0) print_ratio(worst);
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::run({.log = {.level = "error"}}, [&](limber::Job& job) {
    if (argc > 1 && std::string_view(argv[1]) == "--count") {
      job.log("{}", limber::cuda::DriverApi().device_count());
    } else {
      limber::bench::compare(job, limber::bench::is_tiny(argc, argv));
    }
  });
}
