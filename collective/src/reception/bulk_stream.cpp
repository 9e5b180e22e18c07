#include "bulk_stream.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/huge_pages.hpp"
#include "limber/collective/group.hpp"

namespace limber {
namespace {

// Idleness is counted in these waits, so that being suspended blames nobody.
constexpr std::chrono::milliseconds kWait{20};
// A string grows by this much, so that its new pages are cleared while the link is busy.
constexpr std::size_t kPieceBytes = std::size_t{256} << 10;

}  // namespace

BulkStream::BulkStream(Descriptor socket, Seconds patience, std::stop_token stop)
    : socket_(std::move(socket)), patience_(patience), stop_(std::move(stop)) {}

std::size_t BulkStream::account_for(ssize_t result, short awaited) {
  if (result > 0 && !stop_.stop_requested()) {
    idle_ = {};
    return result;
  }
  if (result == 0 || stop_.stop_requested()) throw Error("its connection closed");
  if (errno != EAGAIN && errno != EINTR) throw_system_error("use the connection");
  pollfd socket{.fd = socket_.get(), .events = awaited};
  if (::poll(&socket, 1, kWait.count()) == 0) idle_ += kWait;
  if (idle_ > patience_) throw Error("it is frozen or cut off");
  return 0;
}

void BulkStream::write(std::string_view bytes) {
  while (!bytes.empty()) {
    bytes.remove_prefix(account_for(
        ::send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL), POLLOUT));
  }
}

void BulkStream::read(char* bytes, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    done += account_for(::recv(socket_.get(), bytes + done, size - done, MSG_DONTWAIT), POLLIN);
  }
}

void BulkStream::write(const Reception::Parts& parts) {
  const auto number = [](std::uint64_t value) { return detail::to_bytes(value); };
  write(number(parts.size()));
  for (const auto& [name, bytes] : parts) {
    write(number(name.size()) + name + number(bytes.size()));
    write(bytes);
  }
}

std::uint64_t BulkStream::read_number() {
  std::uint64_t number = 0;
  read(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

std::string BulkStream::read_string() {
  const std::size_t size = read_number();
  std::string bytes;
  reserve_in_huge_pages(bytes, size);
  while (bytes.size() < size) {
    const std::size_t done = bytes.size();
    bytes.resize(std::min(size, done + kPieceBytes));
    read(bytes.data() + done, bytes.size() - done);
  }
  return bytes;
}

Reception::Parts BulkStream::read_parts() {
  Reception::Parts parts;
  for (std::uint64_t left = read_number(); left > 0; --left) {
    std::string name = read_string();
    parts.emplace(std::move(name), read_string());
  }
  return parts;
}

}  // namespace limber
