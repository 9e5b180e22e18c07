// usage: idle_trainer GRADIENT_FLOATS WORK_MICROSECONDS SECONDS
// A trainer that computes nothing, so that all its time is Limber's. Rank 0 prints "stepping" in
// its first step. After SECONDS the last rank sends itself SIGTERM, and prints its figures as JSON.

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <limber/limber.hpp>
#include <new>

#include "limber/base/internal/files.hpp"
#include "measure.hpp"

namespace {

std::atomic<std::int64_t> allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  allocations.fetch_add(1, std::memory_order_relaxed);
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}

[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace limber::bench {
namespace {

struct Nothing {
  [[nodiscard]] static std::int64_t size() { return std::int64_t{1} << 40; }
  [[nodiscard]] static std::size_t fetch(std::span<const std::int64_t> indices) {
    return indices.size();
  }
};

// Shared pages are divided among the processes that map them.
double proportional_mib() {
  const std::string totals = read_small_file("/proc/self/smaps_rollup").value();
  return std::stod(totals.substr(totals.find("Pss:") + 4)) / 1024;
}

struct Mark {
  Clock::time_point time = Clock::now();
  std::int64_t step = 0;
  std::int64_t allocations = ::allocations;
};

void train(Job& job, std::size_t floats, Seconds work, Seconds duration) {
  const Nothing data;
  std::vector<float> state(1024);
  const auto tracked = job.track("state", state);
  Gradients gradients(job, floats);
  DataLoader loader(job, "train", data, {.batch_size = job.replicas()});
  std::optional<Mark> warm, signalled;
  double memory = 0;
  Clock::time_point first;
  Clock::time_point last_step;
  try {
    for (auto& step : loader) {
      for (const auto done = deadline_after(work); work.count() > 0 && Clock::now() < done;) {
      }
      if (!step.reduce(gradients)) throw Error("the reduction failed");
      last_step = Clock::now();
      if (step.number() == 1) {
        first = last_step;
        job.log("stepping");
      }
      if (job.rank() + 1 < job.replicas() || signalled) continue;
      if (!warm && last_step - first > duration / 5) {
        memory = proportional_mib();
        warm = {.step = step.number()};
      } else if (warm && last_step - first > duration) {
        signalled = {.step = step.number()};
        std::raise(SIGTERM);
      }
    }
  } catch (const Interrupt&) {
    if (!signalled) throw;
    const auto steps = static_cast<double>(signalled->step - warm->step);
    fmt::print(R"({{"step_seconds": {}, "allocations_per_step": {}, "stop_steps": {}, )"
               R"("stop_seconds": {}, "memory_mib": {}}})"
               "\n",
               seconds_between(warm->time, signalled->time) / steps,
               static_cast<double>(signalled->allocations - warm->allocations) / steps,
               job.steps() - signalled->step, seconds_since(signalled->time), memory);
    throw;
  }
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::run({.log = {.level = "warning"}}, [&](limber::Job& job) {
    if (argc != 4) throw limber::UsageError("usage: idle_trainer FLOATS WORK_MICROSECONDS SECONDS");
    limber::bench::train(job, std::stoul(argv[1]), limber::Seconds(std::stod(argv[2]) / 1e6),
                         limber::Seconds(std::stod(argv[3])));
  });
}
