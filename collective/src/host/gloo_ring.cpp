#include "gloo_ring.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <gloo/allreduce.h>
#include <gloo/context.h>
#include <gloo/math.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/address.h>
#include <gloo/transport/tcp/device.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>

#include "control/stall_detector.hpp"
#include "limber/base/internal/keep_from_children.hpp"

namespace limber {
namespace {

constexpr const char* kSetUpTag = "the set-up of Gloo";

// This end's, as Gloo prints it. Empty for anything but an IP socket.
std::string address_of(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  const bool is_ip = ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
                     (address.ss_family == AF_INET || address.ss_family == AF_INET6);
  return is_ip ? gloo::transport::tcp::Address(address).str() : "";
}

std::map<std::string, int> open_connections() {
  std::map<std::string, int> connections;
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", no_proc)) {
    const int socket = std::stoi(entry.path().filename());
    connections[address_of(socket)] = socket;
  }
  return connections;
}

// The peer's kernel answers for a process that is slow or suspended, so this means the network.
bool goes_unanswered(int socket) {
  tcp_info info{};
  socklen_t size = sizeof(info);
  ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_retransmits > 0 || info.tcpi_probes > 0;
}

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

// A full mesh whose addresses travel over the control plane rather than through a store.
class GlooRing::Context : public gloo::Context {
 public:
  Context(int index, int count, const std::string& address, Seconds timeout)
      : gloo::Context(index, count) {
    setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
    const SignalsBlocked for_the_devices_thread;
    device_ = gloo::transport::tcp::CreateDevice(address.c_str());
    transportContext_ = device_->createContext(index, count);
    transportContext_->setTimeout(getTimeout());
  }

  // One address for each other member, in order, all of one length.
  std::string listen() {
    std::string addresses;
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::vector<char> address = transportContext_->createPair(peer)->address().bytes();
      addresses.append(address.begin(), address.end());
    }
    return addresses;
  }

  void connect(int peer, std::string_view its_addresses) {
    const std::size_t length = its_addresses.size() / (size - 1);
    const auto address = its_addresses.substr((rank < peer ? rank : rank - 1) * length, length);
    transportContext_->getPair(peer)->connect({address.begin(), address.end()});
  }

  // Gloo does not show its sockets, only their addresses.
  [[nodiscard]] std::vector<Link> links(const std::vector<int>& members) const {
    const std::map<std::string, int> connections = open_connections();
    std::vector<Link> found;
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const auto match = connections.find(transportContext_->getPair(peer)->address().str());
      if (match == connections.end()) continue;
      Descriptor own(::fcntl(match->second, F_DUPFD_CLOEXEC, 0));
      if (address_of(own.get()) != match->first) continue;  // Gloo has closed it meanwhile
      keep_from_children(match->second);
      found.push_back({members[peer], std::move(own)});
      keep_from_children(found.back().socket.get());
    }
    return found;
  }
};

struct GlooRing::Worker {
  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [this] { return task.valid() || closed; });
      if (closed) return;
      std::packaged_task<void()> taken = std::move(task);
      lock.unlock();
      taken();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::packaged_task<void()> task;
  bool closed = false;
};

GlooRing::GlooRing(ControlPlane& plane, const std::vector<int>& members) : plane_(plane) {
  const auto index = static_cast<int>(std::ranges::find(members, plane.rank()) - members.begin());
  const auto count = static_cast<int>(members.size());
  const Roster& roster = plane.roster();
  if (index < count) {
    // The control plane's deadline comes first, because it can name the rank at fault.
    context_ = std::make_shared<Context>(index, count, roster.addresses.at(plane.rank()),
                                         2 * roster.timeouts.collective);
  }
  const auto addresses = plane.allgather(kSetUpTag, context_ ? context_->listen() : "");
  const OperationId operation = plane.enter(Lane::kGradients);
  if (!context_) return;
  worker_ = std::make_shared<Worker>();
  links_ = context_->links(members);
  run(operation, kSetUpTag, [context = context_, addresses, members] {
    for (int peer = 0; peer < context->size; ++peer) {
      if (peer != context->rank) context->connect(peer, addresses.at(members[peer]));
    }
  });
  links_.clear();  // first, since a listener has the address of the connection that it took
  links_ = context_->links(members);
  connected_ = true;
}

void GlooRing::shut_links() const {
  for (const Link& link : links_) ::shutdown(link.socket.get(), SHUT_RDWR);
}

GlooRing::~GlooRing() {
  close_worker();
}

void GlooRing::close_worker() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->closed = true;
  }
  worker_->changed.notify_one();
  abandoned_ ? thread_.detach() : thread_.join();
}

void GlooRing::sum(OperationId operation, std::uint32_t buffer_id, std::span<float> values,
                   const Mapping& owner) {
  run(operation, reduction_tag(buffer_id), [context = context_, buffer_id, values, owner] {
    gloo::AllreduceOptions options(context);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setTag(buffer_id);  // Gloo aborts the process on a message of the wrong length
    options.setOutput(values.data(), values.size());
    options.setReduceFunction([](void* sum, const void* left, const void* right, std::size_t n) {
      gloo::sum<float>(sum, left, right, n);
    });
    gloo::allreduce(options);
  });
}

std::optional<int> GlooRing::unanswering_rank() const {
  if (!connected_) return std::nullopt;
  const auto found = std::ranges::find_if(
      links_, [](const Link& link) { return goes_unanswered(link.socket.get()); });
  return found == links_.end() ? std::nullopt : std::optional(found->rank);
}

// Heartbeats travel only to and from rank 0, and perhaps on another network, so they do not vouch
// for these links. Time is counted in checks, so that being suspended blames nobody.
void GlooRing::await(OperationId operation, std::string_view tag, const std::future<void>& done) {
  const Seconds timeout = plane_.roster().timeouts.heartbeat;
  WaitWatch watch(plane_, operation, tag);
  Seconds silence{0};
  while (!plane_.failed() && done.wait_for(WaitWatch::kInterval) != std::future_status::ready) {
    watch.note_still_waiting();
    const std::optional<int> rank = unanswering_rank();
    silence = rank || !connected_ ? Seconds(silence + WaitWatch::kInterval) : Seconds(0);
    if (silence <= timeout) continue;
    const std::string own_address = plane_.roster().addresses.at(plane_.rank());
    plane_.fail({GroupFailure::Kind::kPeerLost,
                 rank ? fmt::format("rank {} was lost: gradients from rank {} have not reached it "
                                    "for {} s",
                                    *rank, plane_.rank(), timeout.count())
                      : fmt::format("rank {} at {} could not link up with the other nodes in {} s; "
                                    "check network.interface and firewalls",
                                    plane_.rank(), own_address, timeout.count())});
  }
}

void GlooRing::run(OperationId operation, std::string_view tag, std::function<void()> call) {
  if (abandoned_) plane_.raise();
  if (!thread_.joinable()) {
    const SignalsBlocked for_the_worker;
    thread_ = std::thread(&Worker::serve, worker_);
  }
  std::unique_lock lock(worker_->mutex);
  worker_->task = std::packaged_task<void()>(std::move(call));
  std::future<void> done = worker_->task.get_future();
  lock.unlock();
  worker_->changed.notify_one();

  try {
    await(operation, tag, done);
    if (done.wait_for(WaitWatch::kInterval) == std::future_status::ready) {
      done.get();
      return;
    }
  } catch (const std::exception& error) {
    // Gloo knows only an address. The control plane is probably about to name the rank.
    const auto deadline = deadline_after(Seconds(1));
    while (!plane_.failed() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    plane_.fail(
        {GroupFailure::Kind::kPeerLost,
         fmt::format("rank {} lost its link to another node: {}", plane_.rank(), error.what())});
  }
  abandoned_ = true;
  shut_links();
  close_worker();
  plane_.raise();
}

}  // namespace limber
