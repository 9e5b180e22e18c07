#include "gloo_mesh.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <future>
#include <map>
#include <sstream>
#include <thread>

#include "limber/base/internal/keep_from_children.hpp"

namespace limber {
namespace {

std::string text_of(const sockaddr_storage& address) {
  return gloo::transport::tcp::Address(address).str();
}

std::string text_of(std::string_view offered) {
  return text_of(gloo::transport::tcp::Address({offered.begin(), offered.end()}).getSockaddr());
}

using End = decltype(::getsockname);

// Empty for anything but an IP socket.
std::string address_of(End end, int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  const bool is_ip = end(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
                     (address.ss_family == AF_INET || address.ss_family == AF_INET6);
  return is_ip ? text_of(address) : "";
}

std::string own_end(int socket) {
  return address_of(::getsockname, socket);
}

std::string far_end(int socket) {
  return address_of(::getpeername, socket);
}

// As the far end would give them.
std::string both_ends(int socket) {
  return far_end(socket) + ' ' + own_end(socket);
}

// Gloo does not show its sockets, so they are looked for among this process's.
class OpenSockets {
 public:
  using Naming = std::string(int socket);

  explicit OpenSockets(Naming name) : name_(name) {
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int socket = std::stoi(entry.path().filename());
      by_address_[name(socket)] = socket;
    }
    by_address_.erase("");
  }

  [[nodiscard]] Descriptor duplicate(const std::string& address) const {
    const auto match = by_address_.find(address);
    if (match == by_address_.end()) return {};
    Descriptor own(::fcntl(match->second, F_DUPFD_CLOEXEC, 0));
    if (name_(own.get()) != address) return {};  // Gloo has closed it meanwhile
    keep_from_children(match->second);
    keep_from_children(own.get());
    return own;
  }

 private:
  Naming* name_;
  std::map<std::string, int> by_address_;
};

// Threads started meanwhile take no signals. One that is abandoned outlives limber::run, and a
// write to a lost peer would then end the process by SIGPIPE.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

struct GlooMesh::Pairs {
  Pairs(int own_index, int member_count, const std::string& address, Seconds timeout)
      : index(own_index), count(member_count) {
    const SignalsBlocked for_the_devices_thread;
    device = gloo::transport::tcp::CreateDevice(address.c_str());
    context = device->createContext(index, count);
    context->setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
  }

  // One address for each other member, in order, all of one length.
  [[nodiscard]] std::string listen() const {
    std::string addresses;
    for (int peer = 0; peer < count; ++peer) {
      if (peer == index) continue;
      const std::vector<char> address = context->createPair(peer)->address().bytes();
      addresses.append(address.begin(), address.end());
    }
    return addresses;
  }

  // The address that `member` has for `peer`, among those that it listed.
  [[nodiscard]] std::string pick(const std::string& listed, int member, int peer) const {
    const std::size_t length = listed.size() / (count - 1);
    return listed.substr((peer < member ? peer : peer - 1) * length, length);
  }

  void connect(const std::vector<std::string>& addresses) const {
    for (int peer = 0; peer < count; ++peer) {
      if (peer == index) continue;
      context->getPair(peer)->connect({addresses[peer].begin(), addresses[peer].end()});
      // Gloo's own thread would pre-empt the rank, at the cost of a scheduler tick a message.
      context->getPair(peer)->setSync(true, /*busyPoll=*/false);
    }
  }

  int index;
  int count;
  std::shared_ptr<gloo::transport::Device> device;
  std::shared_ptr<gloo::transport::Context> context;
};

GlooMesh::GlooMesh(ControlPlane& plane, const std::vector<int>& members) : plane_(plane) {
  const Roster& roster = plane.roster();
  if (!members.empty()) {
    // The control plane's deadline comes first, because it can name the rank at fault.
    pairs_ = std::make_shared<Pairs>(std::ranges::find(members, plane.rank()) - members.begin(),
                                     members.size(), roster.addresses.at(plane.rank()),
                                     2 * roster.timeouts.collective);
  }
  const auto offers = plane.allgather(kSetUpTag, pairs_ ? pairs_->listen() : "");
  const OperationId operation = plane.enter(Lane::kGradients);
  std::vector<std::string> addresses(members.size());
  if (pairs_) {
    const OpenSockets listeners(own_end);
    for (int peer = 0; peer < pairs_->count; ++peer) {
      if (peer == pairs_->index) continue;
      addresses[peer] = pairs_->pick(offers.at(members[peer]), peer, pairs_->index);
      const std::string own = pairs_->pick(offers.at(plane.rank()), pairs_->index, peer);
      sockets_.push_back(listeners.duplicate(text_of(own)));
    }
    connect(operation, addresses);
  }
  find_sockets(members, addresses);
}

gloo::transport::Pair& GlooMesh::pair(int peer) const {
  return *pairs_->context->getPair(peer);
}

// A listening address may serve several pairs. So the end that called finds its socket by the
// address that it called, and tells the other end both addresses: the kernel may call several
// from one port.
void GlooMesh::find_sockets(const std::vector<int>& members,
                            const std::vector<std::string>& addresses) {
  sockets_.clear();
  sockets_.resize(members.size());
  const OpenSockets calls(far_end);
  std::string called_from;
  for (std::size_t peer = 0; peer < members.size(); ++peer) {
    if (!addresses[peer].empty()) sockets_[peer] = calls.duplicate(text_of(addresses[peer]));
    const int socket = sockets_[peer].get();
    called_from += own_end(socket) + ' ' + far_end(socket) + '\n';
  }
  const auto callers = plane_.allgather(kSetUpTag, called_from);
  const OpenSockets connections(both_ends);
  for (std::size_t peer = 0; peer < members.size(); ++peer) {
    if (sockets_[peer] || addresses[peer].empty()) continue;
    std::istringstream lines(callers.at(members[peer]));
    std::string address;
    for (int line = 0; line <= pairs_->index; ++line) std::getline(lines, address);
    if (address != " ") sockets_[peer] = connections.duplicate(address);
    if (!sockets_[peer]) fail(Error("its socket has closed"));
  }
}

void GlooMesh::shut() const {
  for (const Descriptor& socket : sockets_) ::shutdown(socket.get(), SHUT_RDWR);
}

// Connecting cannot be interrupted, so it runs on a thread that can be abandoned. Time is counted
// in checks, so that being suspended blames nobody.
void GlooMesh::connect(OperationId operation, const std::vector<std::string>& addresses) {
  std::packaged_task<void()> task([pairs = pairs_, addresses] { pairs->connect(addresses); });
  std::future<void> done = task.get_future();
  std::thread thread = (SignalsBlocked(), std::thread(std::move(task)));
  const Seconds timeout = plane_.roster().timeouts.heartbeat;
  WaitWatch watch(plane_, operation, kSetUpTag);
  for (Seconds waited{0}; done.wait_for(WaitWatch::kInterval) != std::future_status::ready;
       waited += WaitWatch::kInterval) {
    watch.note_still_waiting();
    if (waited > timeout) {
      plane_.fail({GroupFailure::Kind::kPeerLost,
                   fmt::format("rank {} at {} could not link up with the other nodes in {} s; "
                               "check network.interface and firewalls",
                               plane_.rank(), plane_.roster().addresses.at(plane_.rank()),
                               timeout.count())});
    }
    if (!plane_.failed()) continue;
    shut();
    thread.detach();
    plane_.raise();
  }
  thread.join();
  try {
    done.get();
  } catch (const std::exception& error) {
    fail(error);
  }
}

void GlooMesh::fail(const std::exception& error) const {
  // Gloo knows only an address. The control plane is probably about to name the rank.
  const auto deadline = deadline_after(Seconds(1));
  while (!plane_.failed() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  plane_.fail(
      {GroupFailure::Kind::kPeerLost,
       fmt::format("rank {} lost its link to another node: {}", plane_.rank(), error.what())});
  plane_.raise();
}

}  // namespace limber
