#include "rail_links.hpp"

#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <climits>
#include <cstring>

#include "control/stall_detector.hpp"
#include "limber/base/internal/check.hpp"
#include "spinning.hpp"

namespace limber {
namespace {

// A few times the cost of sleeping and being woken.
constexpr std::chrono::microseconds kMaxSpin{200};
// Asked for; the kernel grants twice this, or twice net.core.wmem_max.
constexpr int kSendBufferBytes = 2 << 20;

void make_room_to_send(int socket) {
  set_socket_option(socket, SOL_SOCKET, SO_SNDBUF, kSendBufferBytes);
  set_socket_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
}

// The peer's kernel answers for a process that is slow or suspended, so this means the network.
// It may ignore a single probe of a full window, though.
bool goes_unanswered(int socket) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
}

// Makes poll() wait for a whole message. A read must not, since it could miss its wake-up.
class LowWaterMark {
 public:
  LowWaterMark(int socket, std::size_t bytes) : socket_(socket) { set(bytes); }
  LowWaterMark(const LowWaterMark&) = delete;
  LowWaterMark& operator=(const LowWaterMark&) = delete;
  ~LowWaterMark() { set(1); }

 private:
  void set(std::size_t bytes) const {
    set_socket_option(socket_, SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(bytes));
  }

  int socket_;
};

}  // namespace

// A socket counts as writable when a third of its buffer is free. A message must fit in that, or
// two ranks could block in sending to each other.
std::size_t RailLinks::longest_message(ControlPlane& plane) {
  const Descriptor probe(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  make_room_to_send(probe.get());
  int granted = 0;
  socklen_t size = sizeof(granted);
  if (::getsockopt(probe.get(), SOL_SOCKET, SO_SNDBUF, &granted, &size) != 0)
    throw_system_error("size a socket's send buffer");
  for (const std::string& other : plane.allgather(kMeshSetUpTag, std::to_string(granted)))
    granted = std::min(granted, std::stoi(other));
  return granted / 3;
}

RailLinks::RailLinks(ControlPlane& plane, std::vector<int> members)
    : plane_(plane),
      members_(std::move(members)),
      sockets_(connect_mesh(plane, members_)),
      may_spin_(spinning_is_free(plane)) {
  for (const Descriptor& each : sockets_) {
    make_room_to_send(each.get());
    set_socket_option(each.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  }
}

void RailLinks::send(int peer, std::span<const std::byte> message) {
  while (!message.empty()) {
    const ssize_t result = ::send(socket(peer), message.data(), message.size(), MSG_NOSIGNAL);
    message = message.subspan(bytes_moved(peer, result));
  }
}

void RailLinks::receive(int peer, std::span<std::byte> message) {
  while (!message.empty()) {
    const ssize_t result = ::recv(socket(peer), message.data(), message.size(), MSG_WAITALL);
    message = message.subspan(bytes_moved(peer, result));
  }
}

std::size_t RailLinks::bytes_moved(int peer, ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && errno == EINTR) return 0;
  lose_link(plane_, members_[peer], result == 0 ? "it has closed" : std::strerror(errno));
}

// Ends any call that blocks. For any thread.
void RailLinks::shut() const {
  for (const Descriptor& each : sockets_) ::shutdown(each.get(), SHUT_RDWR);
}

bool RailLinks::has_arrived(Expected incoming) const {
  int bytes = 0;
  ::ioctl(socket(incoming.peer), FIONREAD, &bytes);
  return static_cast<std::size_t>(bytes) >= incoming.bytes;
}

bool RailLinks::has_room(int peer) const {
  pollfd watched{.fd = socket(peer), .events = POLLOUT};
  return ::poll(&watched, 1, 0) > 0;
}

bool RailLinks::await(OperationId operation, std::uint32_t buffer_id,
                      std::optional<Expected> incoming, std::optional<int> outgoing) {
  const Clock::time_point give_up = Clock::now() + kMaxSpin;
  while (true) {
    if (incoming && has_arrived(*incoming)) return true;
    if (outgoing && has_room(*outgoing)) return false;
    // On a slow link a spin would only take the core from the backward pass.
    if (!may_spin_ || !waits_are_short_ || Clock::now() > give_up) break;
    ::sched_yield();
  }
  const std::string tag = reduction_tag(buffer_id);
  const bool arrived = sleep({plane_, operation, tag}, incoming, outgoing);
  waits_are_short_ = Clock::now() < give_up;
  return arrived;
}

// Heartbeats travel only to and from rank 0, and perhaps on another network, so they do not vouch
// for these links. Time is counted in checks, so that being suspended blames nobody.
bool RailLinks::sleep(WaitWatch watch, std::optional<Expected> incoming,
                      std::optional<int> outgoing) {
  std::array<pollfd, 2> sockets{{{incoming ? socket(incoming->peer) : -1, POLLIN, 0},
                                 {outgoing ? socket(*outgoing) : -1, POLLOUT, 0}}};
  std::optional<LowWaterMark> mark;
  if (incoming) mark.emplace(sockets[0].fd, incoming->bytes);
  const Seconds timeout = plane_.roster().timeouts.heartbeat;
  Seconds silence{0};
  Clock::time_point checked = Clock::now();
  while (true) {
    if (plane_.failed()) plane_.raise();
    const int ready = ::poll(sockets.data(), sockets.size(), WaitWatch::kInterval.count());
    if (ready > 0) return sockets[0].revents != 0;
    watch.note_still_waiting();
    if (ready < 0 && Clock::now() < checked + WaitWatch::kInterval) continue;  // a signal
    checked = Clock::now();
    const std::optional<int> rank = unanswering_rank();
    silence = rank ? Seconds(silence + WaitWatch::kInterval) : Seconds(0);
    if (!rank || silence <= timeout) continue;
    plane_.fail(
        {GroupFailure::Kind::kPeerLost,
         fmt::format("rank {} was lost: gradients from rank {} have not reached it for {} s", *rank,
                     plane_.rank(), timeout.count())});
  }
}

std::optional<int> RailLinks::unanswering_rank() const {
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (goes_unanswered(socket(peer))) return members_[peer];
  }
  return std::nullopt;
}

}  // namespace limber
