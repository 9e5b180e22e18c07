#include "lease_pulse.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <charconv>
#include <sstream>

#include "limber/base/internal/boot_id.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/checksum.hpp"

namespace limber::checkpoint {
namespace {

constexpr const char* kPulseFile = "pulse";
/// Padded to this, so that each pulse covers the last. Its checksum follows.
constexpr std::size_t kBodyBytes = 1000;
constexpr std::size_t kMaxPulseBytes = 4096;
constexpr int kMaxReads = 5;

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string sealed(std::string body) {
  body.resize(kBodyBytes, ' ');
  return fmt::format("{}\n{:016x}\n", body, checksum_of(body));
}

template <class Number>
std::optional<Number> number_in(const std::string& text) {
  Number number{};
  const bool read =
      std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc();
  return read ? std::optional(number) : std::nullopt;
}

}  // namespace

// Overwrites in place, which works on a full disk, and closes, which makes it visible over NFS.
void LeasePulse::write(const Path& folder, const FileLock& lock, std::string_view beat,
                       std::uint64_t origin, std::string_view status) {
  const Path path = folder / kPulseFile;
  const Descriptor file(open_afresh(path, O_WRONLY | O_CREAT));
  if (!file) throw_system_error("open " + path.string());
  const std::string text = sealed(fmt::format(
      "{:20}\nprocess {} on {}\n{}\n{}\n{}\n{}\n{}\n", beat, ::getpid(), host_name(), boot_id(),
      lock.scope(), Clock::now().time_since_epoch().count(), origin, status));
  if (::write(file.get(), text.data(), text.size()) < 0) {
    throw_system_error("write " + path.string());
  }
}

LeasePulse LeasePulse::read(const Path& folder) {
  const Path path = folder / kPulseFile;
  // A read that overlaps a write may get a part of each.
  for (int reads = 0; reads < kMaxReads; ++reads) {
    LeasePulse pulse;
    pulse.folder_ = folder;
    try {
      pulse.text_ = read_small_file(path, kMaxPulseBytes).value_or("");
    } catch (const Error&) {
      continue;
    }
    if (pulse.text_.size() >= kBodyBytes && pulse.text_ != sealed(pulse.text_)) continue;
    if (struct stat about{}; ::stat(path.c_str(), &about) == 0) {
      pulse.written_ += std::chrono::seconds(about.st_mtim.tv_sec) +
                        std::chrono::microseconds(about.st_mtim.tv_nsec / 1000);
    }
    return pulse;
  }
  return {};
}

std::string LeasePulse::line(Line which) const {
  std::istringstream lines(text_);
  std::string text;
  for (int number = 0; number <= which; ++number) {
    if (!std::getline(lines, text)) return "";
  }
  return text;
}

bool LeasePulse::beats_after(const LeasePulse& earlier) const {
  return text_ != earlier.text_ && !text_.empty() && !released();
}

std::string LeasePulse::holder() const {
  return line(kHolder);
}

bool LeasePulse::from_another_host() const {
  return !text_.empty() && !holder().ends_with(" on " + host_name());
}

bool LeasePulse::shares_locks() const {
  if (line(kBoot).empty()) return !from_another_host();
  return line(kLockScope) == FileLock::scope_at(folder_);
}

std::optional<Seconds> LeasePulse::steady_age() const {
  const auto ticks = number_in<Clock::rep>(line(kSteadyTime));
  if (!ticks || boot_id().empty() || line(kBoot) != boot_id()) return std::nullopt;
  return Seconds(Clock::now().time_since_epoch()) - Seconds(Clock::duration(*ticks));
}

std::optional<std::uint64_t> LeasePulse::origin() const {
  return number_in<std::uint64_t>(line(kOrigin));
}

std::string LeasePulse::status() const {
  return line(kStatus);
}

}  // namespace limber::checkpoint
