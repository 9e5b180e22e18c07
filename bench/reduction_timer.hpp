#pragma once

#include <mpi.h>

#include <limber/limber.hpp>

#include "measure.hpp"

namespace limber::bench {

inline constexpr std::size_t kKiB = 1024 / sizeof(float);

/// Times reductions of one size under mpirun. Each gives the slowest rank's seconds.
class ReductionTimer {
 public:
  explicit ReductionTimer(std::size_t size) : pool_(2 * size) { fill_randomly(pool_); }

  /// Writes the buffer afresh first, as a backward pass would.
  template <class Action>
  double operator()(std::span<float> buffer, const Action& action) {
    std::copy_n(&pool_[random_() % buffer.size()], buffer.size(), buffer.begin());
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = seconds_of(action);
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
  }

  double limber(StepDriver& driver, Gradients& gradients) {
    double seconds = 0;
    for (auto& step : driver.micro_batches(driver.begin_step().value())) {
      seconds = (*this)(gradients.span(), [&] {
        if (!step.reduce(gradients)) throw Error("the reduction failed");
      });
    }
    return seconds;
  }

  double mpi(std::span<float> values) {
    return (*this)(values, [&] {
      MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT,
                    MPI_SUM, MPI_COMM_WORLD);
    });
  }

 private:
  std::vector<float> pool_;
  std::minstd_rand random_;
};

struct Trial {
  std::size_t kib = 0;
  int rounds = 0;
};

/// The whole of a main whose arguments are KIB ROUNDS [KIB ROUNDS]...
inline int run_under_mpi(int argc, char** argv, void (*compare)(Job&, std::span<const Trial>)) {
  MPI_Init(&argc, &argv);
  const int status = run({.log = {.level = "warning"}}, [&](Job& job) {
    std::vector<Trial> trials;
    for (int at = 1; at + 1 < argc; at += 2)
      trials.push_back({std::stoul(argv[at]), std::stoi(argv[at + 1])});
    compare(job, trials);
  });
  MPI_Finalize();
  return status;
}

}  // namespace limber::bench
