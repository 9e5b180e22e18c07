// Behaves towards `limber run` as a trainer's rank does. usage: fake_rank [flood | advance]
//
// It runs until it is asked to stop (exit 143) or SIGUSR2 stands in for a lost peer (exit 75). Its
// save lasts for as long as the job directory has a file named "slow".

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "limber/base/internal/files.hpp"
#include "limber/checkpoint/internal/store.hpp"

namespace {

std::atomic<int> exit_code = 0;
std::atomic<int> interrupts = 0;

void on_signal(int number) {
  if (number == SIGINT && ++interrupts > 1) std::_Exit(128 + SIGINT);
  int running = 0;
  exit_code.compare_exchange_strong(
      running, number == SIGUSR2 ? limber::exit_code::kRestart : limber::exit_code::kStopped);
}

void say(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

void nap() {
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  const std::filesystem::path directory = std::getenv("LIMBER_DIR");
  const std::string rank = std::getenv("LIMBER_RANK");
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART;
    ::sigaction(number, &action, nullptr);
  }

  if (mode == "advance") {
    limber::CheckpointStore store(directory, {}, {});
    store.save({.step = store.load_newest().value_or(limber::Snapshot()).step + 1});
    return limber::exit_code::kRestart;
  }
  limber::replace_file(directory / ("pid" + rank), std::to_string(::getpid()), {.durable = false});
  while (exit_code == 0) {
    if (mode == "flood") {
      say(std::string(1000, 'x'));
    } else {
      nap();
    }
  }
  say(fmt::format("rank {} is saving", rank));
  while (std::filesystem::exists(directory / "slow")) nap();
  const std::string report =
      fmt::format("one of {}, {} interrupts", std::getenv("LIMBER_REPLICAS"), interrupts.load());
  limber::replace_file(directory / ("saved" + rank), report, {.durable = false});
  return exit_code;
}
