#include "api/departure.hpp"

#include <cmath>
#include <thread>

#include "common/environment.hpp"
#include "common/signals.hpp"
#include "launch/launch_reader.hpp"
#include "limber/checkpoint/internal/lease_watch.hpp"
#include "limber/runtime/internal/launch_status.hpp"

namespace limber {
namespace {

bool asks_for_restart(int code) {
  return code == exit_code::kStopped || code == exit_code::kRestart;
}

// When a node joins or restarts, each of torchrun's agents stops its workers in its own time. One
// that exits before its own agent has asked counts as a failure there.
void await_own_agent(Process& process) {
  constexpr double kPatienceSeconds = 10;
  process.membership.reset();
  process.lease.reset();
  const double time_left =
      process.settings.limit.seconds.value_or(INFINITY) - seconds_since(process.launched);
  const auto deadline = deadline_after(Seconds(std::min(kPatienceSeconds, time_left - 1)));
  while (!stop_signalled() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

Departure::Departure(const std::filesystem::path& directory)
    : directory_(directory),
      code_after_order_(exit_code_after_stop_order()),
      earlier_order_(code_after_order_ == exit_code::kStopped ? std::nullopt : generation_told()) {}

std::optional<std::uint64_t> Departure::generation_told() const {
  return directory_.empty() ? std::nullopt : generation_told_to_stop(directory_);
}

int Departure::leave(Process& process, int code) const {
  process.note_exit_code(code);
  const std::optional<std::uint64_t> order =
      asks_for_restart(code) ? generation_told() : std::nullopt;
  const bool replaced =
      code_after_order_ != exit_code::kStopped && order && order != earlier_order_;
  const int shown = replaced ? code_after_order_ : exit_code_under(process.supervisor, code);
  if (asks_for_restart(shown) && has_several_agents(read_environment())) await_own_agent(process);
  if (code != exit_code::kStopped) return shown;
  // `limber run` passes the order on as a SIGTERM, which may find this rank already leaving.
  if (order) expect_stop_signal();
  answer_stop_signals();
  return shown;
}

}  // namespace limber
