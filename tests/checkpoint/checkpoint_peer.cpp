// One rank's use of a job directory, for tests that need to kill or freeze it.
// usage: checkpoint_peer DIR GENERATION ACTION...   Generation 0 acquires the lease.

#include <unistd.h>

#include <thread>

#include "limber/checkpoint/internal/rescue.hpp"
#include "limber/checkpoint/internal/store.hpp"

namespace {

void say(std::string_view text) {
  fmt::print("{}\n", text);
  std::fflush(stdout);
}

[[noreturn]] void hang(std::string_view state) {
  say(state);
  while (true) ::pause();
}

void act(const std::string& action, const std::string& directory, const limber::Lease& lease,
         limber::CheckpointStore& store) {
  if (action == "hold") hang("holding");
  if (action == "await-loss") {
    say("holding");
    while (!lease.lost()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  } else if (action == "hang-in-rescue") {
    limber::save_as_survivor(directory, lease.generation(),
                             []() -> std::int64_t { hang("elected"); }, limber::Seconds(600), {});
  } else if (action == "check") {
    store.check_writable();
  } else if (action == "load") {
    say(fmt::format("loaded {}", store.load_newest().value().step));
  } else {
    // A number: save that many bytes, as that step.
    const int size = std::stoi(action);
    store.save({.step = size, .states = {{"model", std::string(size, 'w')}}});
    say("saved " + action);
  }
}

}  // namespace

int main(int argc, char** argv) {
  using namespace limber;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const std::string& directory = arguments.at(0);
  const std::uint64_t generation = std::stoull(arguments.at(1));
  try {
    const Lease lease = generation == 0 ? Lease::acquire(directory, Seconds(600), {})
                                        : Lease::join(directory, generation);
    CheckpointStore store(directory, {.keep = 1, .generation = lease.generation()}, {});
    for (const std::string& action : std::span(arguments).subspan(2)) {
      try {
        act(action, directory, lease, store);
      } catch (const Error& error) {
        say(error.what());
      }
    }
    return exit_code::kFinished;
  } catch (const Error& error) {
    say(error.what());
    return exit_code::kFailed;
  }
}
