#include "shared_memory.hpp"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <map>
#include <new>
#include <set>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/keep_from_children.hpp"
#include "link/handshake.hpp"

namespace limber {
namespace {

Mapping map(std::size_t bytes, int flags, int fd) {
  void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
  if (start == MAP_FAILED && errno == ENOMEM) throw std::bad_alloc();
  if (start == MAP_FAILED) throw_system_error(fmt::format("map {} bytes", bytes));
  ::madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), [bytes](std::byte* data) { ::munmap(data, bytes); }};
}

// None of these sockets ever blocks: a collective comes between each send and its receive.
Descriptor local_socket() {
  return Descriptor(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

// Binds or connects to a name in the abstract namespace, which has no file to clean up.
bool attach(decltype(::connect) call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  ("limber-" + name).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
}

// The socket's name is visible to the whole host, so callers also show a token.
std::vector<Descriptor> accept_holders_of(const std::string& token, const Descriptor& listener) {
  std::vector<Descriptor> members;
  while (Descriptor caller{
      ::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    std::string shown(token.size(), '\0');
    if (::recv(caller.get(), shown.data(), shown.size(), 0) > 0 && shown == token) {
      members.push_back(std::move(caller));
    }
  }
  return members;
}

struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec body{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

// A failure shows at the receiver, or as that rank's loss.
void send_descriptor(const Descriptor& socket, int fd) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  ::sendmsg(socket.get(), &message.header, MSG_NOSIGNAL);
}

Descriptor receive_descriptor(const Descriptor& socket) {
  DescriptorMessage message;
  const bool received = ::recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) > 0;
  const cmsghdr* rights = received ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights == nullptr) throw_system_error("receive shared memory from the node's first rank");
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
  return Descriptor(fd);
}

Descriptor anonymous_file() {
  return Descriptor(::memfd_create("limber", MFD_CLOEXEC));
}

}  // namespace

Mapping map_private(std::size_t bytes) {
  return map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

MemoryDomain::MemoryDomain(ControlPlane& plane, bool enabled, const Logger& log) : plane_(plane) {
  const std::vector<int>& leader_of = plane.roster().leaders;
  const int leader = leader_of[plane.rank()];
  const bool leading = leader == plane.rank();
  const auto others = plane.neighbours().size() - 1;
  const std::string tag = "the set-up of shared memory";

  Descriptor socket = others > 0 && enabled ? local_socket() : Descriptor();
  const std::string own_name = random_token();
  bool working = enabled;
  if (leading && others > 0) {
    working = anonymous_file() && attach(::bind, socket, own_name) &&
              ::listen(socket.get(), SOMAXCONN) == 0;
  }
  const std::string offer = plane.allgather(tag, own_name + random_token()).at(leader);
  const std::string token = offer.substr(own_name.size());
  if (!leading) {
    working = attach(::connect, socket, offer.substr(0, own_name.size())) &&
              ::send(socket.get(), token.data(), token.size(), MSG_NOSIGNAL) > 0;
  }
  plane.barrier(tag);
  if (leading) {
    sockets_ = accept_holders_of(token, socket);
    working = working && sockets_.size() == others;
  } else {
    sockets_.push_back(std::move(socket));
  }
  for (const Descriptor& each : sockets_) keep_from_children(each.get());

  const std::vector<std::string> verdicts = plane.allgather(tag, working ? "yes" : "");
  std::set<int> split_nodes;
  for (int rank = 0; rank < plane.size(); ++rank) {
    if (verdicts[rank].empty()) split_nodes.insert(leader_of[rank]);
  }
  std::map<int, std::vector<int>> by_first_rank;
  for (int rank = 0; rank < plane.size(); ++rank)
    by_first_rank[split_nodes.contains(leader_of[rank]) ? rank : leader_of[rank]].push_back(rank);
  for (auto& [first, ranks] : by_first_rank) domains_.push_back(std::move(ranks));
  if (!split_nodes.contains(leader)) {
    index_ = plane.group().local_rank();
    size_ = static_cast<int>(others) + 1;
  } else if (leading && enabled && others > 0) {
    log.warn("the ranks of this node cannot share memory, so their gradients go over TCP");
  }
}

Mapping MemoryDomain::map_shared(const std::string& tag, std::size_t bytes) {
  Descriptor file;
  if (size_ > 1 && index_ == 0) {
    file = anonymous_file();
    if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
      throw_system_error(fmt::format("create {} bytes of shared memory", bytes));
    }
    for (const Descriptor& member : sockets_) send_descriptor(member, file.get());
  }
  plane_.barrier(tag);
  if (size_ == 1) return map_private(bytes);
  if (index_ > 0) file = receive_descriptor(sockets_.front());
  return map(bytes, MAP_SHARED, file.get());
}

}  // namespace limber
