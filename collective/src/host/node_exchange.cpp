#include "node_exchange.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "control/stall_detector.hpp"
#include "spinning.hpp"

namespace limber {
namespace {

// Several times the cost of sleeping and being woken, which would delay the next meeting too.
constexpr std::chrono::microseconds kMaxSpin{500};
constexpr int kSpinsBetweenChecks = 32;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void futex(std::atomic<std::uint32_t>& word, int op, std::uint32_t value,
           const timespec* timeout = nullptr) {
  ::syscall(SYS_futex, &word, op, value, timeout, nullptr, 0);
}

}  // namespace

NodeExchange::NodeExchange(ControlPlane& plane, MemoryDomain& domain)
    : plane_(plane),
      index_(domain.index()),
      may_spin_(spinning_is_free(plane)),
      memory_(domain.map_shared("the set-up of the reduction",
                                sizeof(Bell) + domain.size() * sizeof(Slot))),
      bell_(reinterpret_cast<Bell*>(memory_.get())),
      slots_(reinterpret_cast<Slot*>(bell_ + 1), domain.size()) {}

void NodeExchange::meet(OperationId operation) {
  if (slots_.size() == 1) return;
  own().cpu.store(::sched_getcpu(), std::memory_order_relaxed);
  own().meetings = ++meetings_;
  if (!all_arrived()) {
    if (!may_spin_ || !spin()) sleep(operation);
  } else if (bell_->sleepers > 0) {
    ring();
  }
}

void NodeExchange::ring() const {
  ++bell_->rings;
  futex(bell_->rings, FUTEX_WAKE, INT_MAX);
}

bool NodeExchange::has_arrived(const Slot& slot) const {
  return slot.meetings != meetings_ - 1;  // ranks are never more than one meeting apart
}

bool NodeExchange::all_arrived() const {
  return std::ranges::all_of(slots_, [this](const Slot& slot) { return has_arrived(slot); });
}

bool NodeExchange::spin() const {
  const int cpu = own().cpu.load(std::memory_order_relaxed);
  const auto needs_this_core = [&](const Slot& slot) {
    return !has_arrived(slot) && slot.cpu.load(std::memory_order_relaxed) == cpu;
  };
  if (std::ranges::any_of(slots_, needs_this_core)) return false;
  const auto give_up = Clock::now() + kMaxSpin;
  do {
    for (int spins = 0; spins < kSpinsBetweenChecks; ++spins) {
      if (all_arrived()) return true;
      relax();
    }
  } while (Clock::now() < give_up);
  return false;
}

void NodeExchange::sleep(OperationId operation) {
  static constexpr timespec kNap{0, std::chrono::nanoseconds(WaitWatch::kInterval).count()};
  WaitWatch watch(plane_, operation, kReductionTag);
  while (true) {
    ++bell_->sleepers;
    const std::uint32_t rings = bell_->rings;
    const bool failed = plane_.failed();
    if (!failed && !all_arrived()) futex(bell_->rings, FUTEX_WAIT, rings, &kNap);
    --bell_->sleepers;
    if (all_arrived()) return;
    if (failed) plane_.raise();
    watch.note_still_waiting();
  }
}

}  // namespace limber
