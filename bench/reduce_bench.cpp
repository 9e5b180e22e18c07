// usage: reduce_bench KIB ROUNDS [KIB ROUNDS]...
// Times step.reduce, Open MPI's and Gloo's allreduce and a memcpy, for bench/reduce.

#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <mpi.h>

#include <limber/limber.hpp>

#include "reduction_timer.hpp"

namespace limber::bench {
namespace {

struct Medians {
  double limber, mpi, gloo, copy;
};

class Contest {
 public:
  explicit Contest(Job& job)
      : job_(job),
        driver_(job, "bench", {.batch_size = 2 * job.replicas() + 1}),  // unequal weights
        gloo_(std::make_shared<gloo::rendezvous::Context>(job.rank(), job.replicas())) {
    gloo::rendezvous::FileStore store(job.directory());
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    gloo_->connectFullMesh(store, device);
  }

  Medians run(std::size_t size, int rounds) {
    Gradients gradients(job_, size, {.zero_on_advance = false});
    std::vector<float> plain(size);
    std::vector<float> copy(size);
    ReductionTimer time(size);
    std::vector<double> limber, mpi, gloo, memcpy;
    for (int round = 0; round < rounds; ++round) {
      limber.push_back(time.limber(driver_, gradients));
      mpi.push_back(time.mpi(plain));
      gloo.push_back(time(plain, [&] { gloo_sum(plain); }));
      memcpy.push_back(time(plain, [&] { std::ranges::copy(plain, copy.begin()); }));
    }
    driver_.end_pass();
    return {median(limber), median(mpi), median(gloo), median(memcpy)};
  }

 private:
  void gloo_sum(std::span<float> values) {
    gloo::AllreduceOptions options(gloo_);
    options.setOutput(values.data(), values.size());
    options.setReduceFunction([](void* sum, const void* left, const void* right, std::size_t n) {
      gloo::sum<float>(sum, left, right, n);
    });
    gloo::allreduce(options);
  }

  Job& job_;
  StepDriver driver_;
  std::shared_ptr<gloo::rendezvous::Context> gloo_;
};

void compare(Job& job, std::span<const Trial> trials) {
  Contest contest(job);
  for (const auto [kib, rounds] : trials) {
    const Medians times = contest.run(kib * kKiB, rounds);
    job.log(R"({{"kib": {}, "limber": {}, "mpi": {}, "gloo": {}, "copy": {}}})", kib, times.limber,
            times.mpi, times.gloo, times.copy);
  }
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::bench::run_under_mpi(argc, argv, limber::bench::compare);
}
