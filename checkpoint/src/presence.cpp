#include "presence.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>

#include "lease_pulse.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/checksum.hpp"

namespace limber::checkpoint {
namespace {

constexpr std::string_view kPrefix = "present-";

std::string prefix_for(const std::string& scope) {
  return fmt::format("{}{:016x}", kPrefix, checksum_of(scope));
}

/// The latest beats of all whom the lock does not speak for; empty if there are none.
std::string read_beats(const Path& folder, FileLock::State lock) {
  std::string beats;
  try {
    std::vector<std::string> names = FileSystem::real().list(folder);
    std::ranges::sort(names);
    const std::string own = prefix_for(FileLock::scope_at(folder));
    for (const std::string& name : names) {
      if (!name.starts_with(kPrefix)) continue;
      if (lock == FileLock::State::kFree && name.starts_with(own)) continue;
      beats += name + read_small_file(folder / name).value_or("");
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): bad storage must not block a relaunch
  }
  return beats;
}

}  // namespace

Presence::Presence(const Path& folder, const FileLock& lock)
    : path_(folder / unique_name(prefix_for(lock.scope()))) {
  open_afresh(path_, O_WRONLY | O_CREAT);
}

Presence::~Presence() {
  FileSystem::real().discard(path_);
}

void Presence::beat() {
  const Descriptor file = open_afresh(path_, O_WRONLY);
  const std::string text = std::to_string(++beats_);
  if (file) std::ignore = ::write(file.get(), text.data(), text.size());
}

std::jthread Presence::keep_beating() {
  return std::jthread([this](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any wake;
    while (!wake.wait_for(lock, stop, kRenewalInterval, [&] { return stop.stop_requested(); })) {
      beat();
    }
  });
}

std::optional<bool> PresenceWatch::anyone(FileLock::State lock) {
  if (lock == FileLock::State::kHeld) return true;
  const auto began = Clock::now();
  const std::string earlier = std::exchange(beats_, read_beats(folder_, lock));
  if (beats_.empty()) return false;
  if (beats_ != earlier) {
    has_changed_ = !earlier.empty();
    changed_ = Clock::now();
  }
  if (began - changed_ >= kBriefSilence) return false;
  return has_changed_ ? std::optional(true) : std::nullopt;
}

}  // namespace limber::checkpoint
