// Open MPI's in-place allreduce time ÷ that of step.reduce. Runs under mpirun.

#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <mpi.h>

#include <limber/limber.hpp>
#include <limits>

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

void compare(Job& job, bool tiny) {
  using Sizes = std::vector<std::pair<std::size_t, int>>;  // in KiB, with the rounds of each
  Contest contest(job);
  double worst = std::numeric_limits<double>::infinity();
  job.log("{:>10} {:>12} {:>12} {:>12} {:>12} {:>14}", "KiB", "Limber µs", "Open MPI µs", "Gloo µs",
          "memcpy µs", "MPI ÷ Limber");
  for (const auto& [kib, rounds] :
       tiny ? Sizes{{4, 3}} : Sizes{{64, 1001}, {1024, 301}, {16384, 41}, {65536, 21}}) {
    const Medians times = contest.run(kib * kKiB, rounds);
    worst = std::min(worst, times.mpi / times.limber);
    job.log("{:>10} {:>12.1f} {:>12.1f} {:>12.1f} {:>12.1f} {:>14.2f}", kib, 1e6 * times.limber,
            1e6 * times.mpi, 1e6 * times.gloo, 1e6 * times.copy, times.mpi / times.limber);
  }
  job.group().barrier();
  if (job.rank() == 0) print_ratio(worst);
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int status = limber::run({.log = {.level = "warning"}}, [&](limber::Job& job) {
    limber::bench::compare(job, limber::bench::is_tiny(argc, argv));
  });
  MPI_Finalize();
  return status;
}
