// The stall of a background save ÷ a memcpy of the state, and the whole save beside a plain write.
// Then the peak memory of a job that is stopped while it saves, ÷ its state.

#include <sys/resource.h>

#include <cstring>
#include <limber/limber.hpp>
#include <set>
#include <thread>

#include "limber/base/internal/files.hpp"
#include "measure.hpp"

namespace limber::bench {
namespace {

std::set<std::filesystem::path> checkpoints_of(const Job& job) {
  std::set<std::filesystem::path> found;
  std::error_code none_yet;
  for (const auto& entry :
       std::filesystem::directory_iterator(job.directory() / "checkpoints", none_yet)) {
    if (entry.path().filename().string().starts_with("gen-")) found.insert(entry.path());
  }
  return found;
}

double compare(Job& job, std::size_t bytes) {
  constexpr int kRounds = 5;
  std::vector<float> state(bytes / sizeof(float));
  std::vector<float> copy(state.size());
  const auto tracked = job.track("state", state);
  std::vector<double> stalls, copies, saves, writes;
  for (int round = 0; round < kRounds; ++round) {
    fill_randomly(state);
    copies.push_back(seconds_of([&] { std::memcpy(copy.data(), state.data(), bytes); }));

    const std::filesystem::path plain = job.directory() / "plain";
    writes.push_back(seconds_of(
        [&] { replace_file(plain, {reinterpret_cast<const char*>(copy.data()), bytes}); }));
    std::filesystem::remove(plain);

    const auto before = checkpoints_of(job);
    saves.push_back(seconds_of([&] {
      stalls.push_back(seconds_of([&] { job.checkpoint(); }));
      while (std::ranges::includes(before, checkpoints_of(job))) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }));
  }
  job.log("{:>8} {:>10} {:>10} {:>14} {:>20}", "MiB", "stall ms", "memcpy ms", "whole save ms",
          "write and fsync ms");
  job.log("{:>8} {:>10.1f} {:>10.1f} {:>14.0f} {:>20.0f}", bytes >> 20, 1e3 * median(stalls),
          1e3 * median(copies), 1e3 * median(saves), 1e3 * median(writes));
  return median(stalls) / median(copies);
}

void stop_while_saving(Job& job, std::size_t bytes) {
  std::vector<char> state(bytes, 1);
  const auto tracked = job.track("state", state);
  Gradients gradients(job, 1);
  StepDriver driver(job, "train", {.batch_size = 1});
  while (driver.begin_step()) {
    for (Step& step : driver.micro_batches(1)) state.back() = step.reduce(gradients) ? 2 : 1;
    job.steps() < 3 ? job.checkpoint() : job.request_stop();
  }
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  using namespace limber;
  const std::size_t bytes = std::size_t{1} << (bench::is_tiny(argc, argv) ? 20 : 30);
  const Settings settings{.checkpoint = {.keep = 1}, .log = {.level = "warning"}};

  // First, since the peak counts from the start of the process.
  const int stopped = run(settings, [&](Job& job) { bench::stop_while_saving(job, bytes); });
  if (stopped != exit_code::kStopped) return exit_code::kFailed;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  if (const char* directory = std::getenv("LIMBER_DIR")) {
    std::filesystem::remove_all(std::filesystem::path(directory) / "checkpoints");
  }

  return run(settings, [&](Job& job) {
    const double ratio = bench::compare(job, bytes);
    job.log("peak memory of a stop during a save: {} MiB, {:.2f} times the state",
            usage.ru_maxrss >> 10,
            1024 * static_cast<double>(usage.ru_maxrss) / static_cast<double>(bytes));
    bench::print_ratio(ratio);
  });
}
