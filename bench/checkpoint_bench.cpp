// The stall of a background save ÷ a memcpy of the state, and the whole save beside a plain write.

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

void compare(Job& job, std::size_t bytes) {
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
  print_ratio(median(stalls) / median(copies));
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::run({.checkpoint = {.keep = 1}, .log = {.level = "warning"}},
                     [&](limber::Job& job) {
                       limber::bench::compare(
                           job, std::size_t{1} << (limber::bench::is_tiny(argc, argv) ? 20 : 30));
                     });
}
