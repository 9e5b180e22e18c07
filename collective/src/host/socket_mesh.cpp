#include "socket_mesh.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <thread>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/keep_from_children.hpp"
#include "link/handshake.hpp"

namespace limber {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
// Callers that have not said who they are, beyond one for each member.
constexpr std::size_t kMaxStrangers = 64;

/// Where a member listens, and what its callers must say first.
struct Offer {
  sockaddr_storage address{};
  socklen_t address_bytes = sizeof(address);
  std::array<char, 32> token{};
};

struct Greeting {
  decltype(Offer::token) token{};
  std::int32_t caller = 0;
};

Descriptor own_socket(int socket) {
  if (socket >= 0) keep_from_children(socket);
  return Descriptor(socket);
}

class MeshBuilder {
 public:
  MeshBuilder(ControlPlane& plane, const std::vector<int>& members)
      : plane_(plane),
        members_(members),
        index_(static_cast<int>(std::ranges::find(members, plane.rank()) - members.begin())),
        calls_(index_),
        sockets_(members.size()) {}

  // Each member calls those before it. Time is counted in checks, so that being suspended blames
  // nobody.
  std::vector<Descriptor> build() {
    if (!members_.empty()) listen();
    const std::vector<std::string> offers = plane_.allgather(kMeshSetUpTag, detail::to_bytes(own_));
    WaitWatch watch(plane_, plane_.enter(Lane::kGradients), kMeshSetUpTag);
    for (int peer = 0; peer < index_; ++peer) {
      call(peer, detail::from_bytes<Offer>(offers.at(members_[peer])));
    }
    const Seconds timeout = plane_.roster().timeouts.heartbeat;
    Clock::time_point checked = Clock::now();
    for (Seconds waited{0}; linked_ + 1 < members_.size();) {
      if (waited > timeout) give_up(timeout);
      if (plane_.failed()) plane_.raise();
      serve();
      if (Clock::now() < checked + WaitWatch::kInterval) continue;
      checked = Clock::now();
      waited += WaitWatch::kInterval;
      watch.note_still_waiting();
    }
    plane_.barrier(kMeshSetUpTag);
    return std::move(sockets_);
  }

 private:
  struct Call {
    Descriptor socket;
    Greeting greeting;
  };

  [[nodiscard]] const std::string& own_address() const {
    return plane_.roster().addresses.at(plane_.rank());
  }

  void listen() {
    const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int error = ::getaddrinfo(own_address().c_str(), "0", &hints, &found); error != 0) {
      throw Error(fmt::format("cannot listen at {}: {}", own_address(), ::gai_strerror(error)));
    }
    const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
    listener_ = own_socket(::socket(found->ai_family, kSocketType, 0));
    if (::bind(listener_.get(), found->ai_addr, found->ai_addrlen) != 0 ||
        ::listen(listener_.get(), SOMAXCONN) != 0 ||
        ::getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&own_.address),
                      &own_.address_bytes) != 0) {
      throw_system_error("listen for other nodes at " + own_address());
    }
    random_token().copy(own_.token.data(), own_.token.size());
  }

  void call(int peer, const Offer& offer) {
    Call& call = calls_[peer];
    call = {own_socket(::socket(offer.address.ss_family, kSocketType, 0)), {offer.token, index_}};
    if (!call.socket) throw_system_error("open a socket to another node");
    const auto* address = reinterpret_cast<const sockaddr*>(&offer.address);
    if (::connect(call.socket.get(), address, offer.address_bytes) != 0 && errno != EINPROGRESS) {
      refused(peer);
    }
  }

  void serve() {
    std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
    for (const Call& call : calls_) watched.push_back({call.socket.get(), POLLOUT, 0});
    for (const Descriptor& caller : callers_) watched.push_back({caller.get(), POLLIN, 0});
    if (::poll(watched.data(), watched.size(), WaitWatch::kInterval.count()) <= 0) return;

    auto event = watched.begin() + 1;
    for (int peer = 0; peer < index_; ++peer) {
      if (event++->revents != 0) greet(peer);
    }
    for (Descriptor& caller : callers_) {
      if (event++->revents != 0) identify(std::exchange(caller, {}));
    }
    std::erase_if(callers_, [](const Descriptor& caller) { return !caller; });
    if (watched.front().revents != 0) accept();
  }

  void accept() {
    Descriptor caller = own_socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller && errno == EMFILE) throw_system_error("take a call from another node");
    if (!caller) return;
    set_socket_option(caller.get(), SOL_SOCKET, SO_RCVLOWAT, sizeof(Greeting));
    if (callers_.size() == members_.size() + kMaxStrangers) callers_.pop_front();
    callers_.push_back(std::move(caller));
  }

  void greet(int peer) {
    Call call = std::exchange(calls_[peer], {});
    if (::send(call.socket.get(), &call.greeting, sizeof(Greeting), MSG_NOSIGNAL) < 0)
      refused(peer);
    ::fcntl(call.socket.get(), F_SETFL, 0);
    link(peer, std::move(call.socket));
  }

  void identify(Descriptor caller) {
    Greeting greeting;
    const bool whole =
        ::recv(caller.get(), &greeting, sizeof(greeting), MSG_DONTWAIT) == sizeof(greeting);
    const int peer = greeting.caller;
    if (!whole || greeting.token != own_.token || peer <= index_ || peer >= std::ssize(members_) ||
        sockets_[peer]) {
      return;
    }
    set_socket_option(caller.get(), SOL_SOCKET, SO_RCVLOWAT, 1);
    link(peer, std::move(caller));
  }

  void link(int peer, Descriptor socket) {
    sockets_[peer] = std::move(socket);
    ++linked_;
  }

  [[noreturn]] void refused(int peer) const {
    lose_link(plane_, members_[peer],
              fmt::format("{}; check network.interface and firewalls", std::strerror(errno)));
  }

  void give_up(Seconds timeout) const {
    plane_.fail({GroupFailure::Kind::kPeerLost,
                 fmt::format("rank {} at {} could not link up with the other nodes in {} s; "
                             "check network.interface and firewalls",
                             plane_.rank(), own_address(), timeout.count())});
  }

  ControlPlane& plane_;
  const std::vector<int>& members_;
  int index_;
  Offer own_;
  Descriptor listener_;
  std::vector<Call> calls_;         // by peer, until it has been greeted
  std::deque<Descriptor> callers_;  // oldest first, until they have greeted
  std::vector<Descriptor> sockets_;
  std::size_t linked_ = 0;
};

}  // namespace

void set_socket_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof(value));
}

std::vector<Descriptor> connect_mesh(ControlPlane& plane, const std::vector<int>& members) {
  return MeshBuilder(plane, members).build();
}

void lose_link(ControlPlane& plane, int rank, std::string_view why) {
  // That rank may only have left because of another, which the control plane is about to name.
  const auto deadline = deadline_after(Seconds(1));
  while (!plane.failed() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  plane.fail({GroupFailure::Kind::kPeerLost,
              fmt::format("rank {} lost its link to rank {}: {}", plane.rank(), rank, why)});
  plane.raise();
}

}  // namespace limber
