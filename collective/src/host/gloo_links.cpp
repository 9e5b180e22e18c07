#include "gloo_links.hpp"

#include <fmt/core.h>
#include <gloo/transport/pair.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>
#include <climits>

#include "control/stall_detector.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

// A few times the cost of sleeping and being woken.
constexpr std::chrono::microseconds kMaxSpin{200};
// Asked for; the kernel grants twice this, or twice net.core.wmem_max.
constexpr int kSendBufferBytes = 2 << 20;
constexpr std::size_t kPreambleBytes = 6 * sizeof(std::size_t);  // Gloo's, before each message

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof(value));
}

void make_room_to_send(int socket) {
  set_option(socket, SOL_SOCKET, SO_SNDBUF, kSendBufferBytes);
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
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
    set_option(socket_, SOL_SOCKET, SO_RCVLOWAT, static_cast<int>(bytes));
  }

  int socket_;
};

}  // namespace

// A socket counts as writable when a third of its buffer is free. A message must fit in that, or
// two ranks could block in sending to each other.
std::size_t GlooLinks::longest_message(ControlPlane& plane) {
  const Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  make_room_to_send(socket.get());
  int granted = 0;
  socklen_t size = sizeof(granted);
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &granted, &size) != 0)
    throw_system_error("size a socket's send buffer");
  for (const std::string& other : plane.allgather(GlooMesh::kSetUpTag, std::to_string(granted)))
    granted = std::min(granted, std::stoi(other));
  return granted / 3 - kPreambleBytes;
}

GlooLinks::GlooLinks(ControlPlane& plane, std::vector<int> members, std::span<std::byte> inbox)
    : plane_(plane),
      members_(std::move(members)),
      mesh_(plane, members_),
      inboxes_(members_.size()) {
  const OperationId operation = plane.enter(Lane::kGradients);
  const auto for_each_peer = [&](const auto& action) {
    for (int peer = 0; peer < std::ssize(members_); ++peer) {
      if (members_[peer] != plane.rank()) action(peer);
    }
  };
  // Gloo sizes a send buffer for the longest message so far. After this one it leaves it alone.
  for_each_peer([&](int peer) {
    try {
      inboxes_[peer] =
          mesh_.pair(peer).createRecvBuffer(members_[peer], inbox.data(), inbox.size());
    } catch (const std::exception& error) {
      mesh_.fail(error);
    }
    make_room_to_send(mesh_.socket(peer));
    send(peer, inbox);
    make_room_to_send(mesh_.socket(peer));
  });
  for_each_peer([&](int peer) {
    sleep({plane, operation, GlooMesh::kSetUpTag}, Expected{peer, inbox.size()}, std::nullopt);
    receive(peer);
  });
}

GlooLinks::~GlooLinks() = default;

void GlooLinks::send(int peer, std::span<std::byte> message) {
  try {
    // Slots are named after the sender, since a buffer that goes takes its slot's inbox along.
    const auto buffer =
        mesh_.pair(peer).createSendBuffer(plane_.rank(), message.data(), message.size());
    buffer->send();
    buffer->waitSend();
  } catch (const std::exception& error) {
    mesh_.fail(error);
  }
}

void GlooLinks::receive(int peer) {
  try {
    inboxes_[peer]->waitRecv();
  } catch (const std::exception& error) {
    mesh_.fail(error);
  }
}

bool GlooLinks::has_arrived(Expected incoming) const {
  int bytes = 0;
  ::ioctl(mesh_.socket(incoming.peer), FIONREAD, &bytes);
  return static_cast<std::size_t>(bytes) >= kPreambleBytes + incoming.bytes;
}

bool GlooLinks::has_room(int peer) const {
  pollfd socket{.fd = mesh_.socket(peer), .events = POLLOUT};
  return ::poll(&socket, 1, 0) > 0;
}

bool GlooLinks::await(OperationId operation, std::uint32_t buffer_id,
                      std::optional<Expected> incoming, std::optional<int> outgoing) {
  const Clock::time_point give_up = Clock::now() + kMaxSpin;
  while (true) {
    if (incoming && has_arrived(*incoming)) return true;
    if (outgoing && has_room(*outgoing)) return false;
    // On a slow link a spin would only take the core from the backward pass.
    if (!waits_are_short_ || Clock::now() > give_up) break;
    ::sched_yield();
  }
  const std::string tag = reduction_tag(buffer_id);
  const bool arrived = sleep({plane_, operation, tag}, incoming, outgoing);
  waits_are_short_ = Clock::now() < give_up;
  return arrived;
}

// Heartbeats travel only to and from rank 0, and perhaps on another network, so they do not vouch
// for these links. Time is counted in checks, so that being suspended blames nobody.
bool GlooLinks::sleep(WaitWatch watch, std::optional<Expected> incoming,
                      std::optional<int> outgoing) {
  std::array<pollfd, 2> sockets{{{incoming ? mesh_.socket(incoming->peer) : -1, POLLIN, 0},
                                 {outgoing ? mesh_.socket(*outgoing) : -1, POLLOUT, 0}}};
  std::optional<LowWaterMark> mark;
  if (incoming) mark.emplace(sockets[0].fd, kPreambleBytes + incoming->bytes);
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

std::optional<int> GlooLinks::unanswering_rank() const {
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (goes_unanswered(mesh_.socket(peer))) return members_[peer];
  }
  return std::nullopt;
}

}  // namespace limber
