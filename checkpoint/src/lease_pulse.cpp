#include "lease_pulse.hpp"

#include <fcntl.h>

#include <array>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/descriptor.hpp"
#include "limber/base/internal/files.hpp"

namespace limber::checkpoint {
namespace {

constexpr const char* kPulseFile = "pulse";
constexpr std::size_t kMaxPulseBytes = 4096;

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

// Overwrites in place, which works on a full disk, and closes, which makes it visible over NFS.
void LeasePulse::write(const Path& folder, std::string_view beat) {
  const std::string text = fmt::format("{:20}\nprocess {} on {}\n", beat, ::getpid(), host_name());
  const Path path = folder / kPulseFile;
  const Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file || ::write(file.get(), text.data(), text.size()) < 0) {
    throw_system_error("write " + path.string());
  }
}

LeasePulse LeasePulse::read(const Path& folder) {
  try {
    LeasePulse pulse;
    pulse.text_ = read_small_file(folder / kPulseFile, kMaxPulseBytes).value_or("");
    return pulse;
  } catch (const Error&) {
    return {};
  }
}

bool LeasePulse::beats_after(const LeasePulse& earlier) const {
  return text_ != earlier.text_ && !text_.empty() && !released();
}

std::string LeasePulse::holder() const {
  const std::string rest = text_.substr(text_.find('\n') + 1);
  return rest.substr(0, rest.find('\n'));
}

bool LeasePulse::from_another_host() const {
  return !text_.empty() && !holder().ends_with(" on " + host_name());
}

}  // namespace limber::checkpoint
