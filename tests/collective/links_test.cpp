// The sockets between nodes, and whether ranks may spin while they wait.

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <set>
#include <thread>

#include "collective/on_ranks.hpp"
#include "host/socket_mesh.hpp"
#include "host/spinning.hpp"
#include "support/control_group.hpp"

namespace limber::test {
namespace {

std::set<int> listening_sockets() {
  std::set<int> found;
  for (int socket = 0; socket < 256; ++socket) {
    int listens = 0;
    socklen_t size = sizeof(listens);
    ::getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    if (listens != 0) found.insert(socket);
  }
  return found;
}

Descriptor call(int listener, const std::string& words) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  EXPECT_EQ(::getsockname(listener, address, &size), 0);
  Descriptor socket(::socket(storage.ss_family, SOCK_STREAM, 0));
  EXPECT_EQ(::connect(socket.get(), address, size), 0);
  EXPECT_EQ(::write(socket.get(), words.data(), words.size()), words.size());
  return socket;
}

TEST(SocketMesh, LinksItsMembersThoughStrangersCallFirstAndThenClosesItsPort) {
  const Scratch flags;
  EXPECT_TRUE(on_ranks(4, [&](ControlPlane& plane) {
    plane.barrier("the control plane's port has closed");
    std::vector<Descriptor> calls;
    std::jthread stranger;
    if (plane.rank() == 0) {
      EXPECT_TRUE(eventually([] { return listening_sockets().empty(); }));
      stranger = std::jthread([&] {
        EXPECT_TRUE(eventually([] { return !listening_sockets().empty(); }));
        const int listener = *listening_sockets().begin();
        calls.push_back(call(listener, std::string(32, '0') + detail::to_bytes(1)));
        for (int silent = 0; silent < 80; ++silent) calls.push_back(call(listener, "GET"));
        write_file(flags / "called", "");
      });
    } else {
      EXPECT_TRUE(eventually([&] { return exists(flags / "called"); }));
    }
    const auto members = plane.rank() == 2 ? std::vector<int>() : std::vector{0, 1, 3};
    const std::vector<Descriptor> sockets = connect_mesh(plane, members);
    for (std::size_t peer = 0; peer < members.size(); ++peer) {
      if (members[peer] == plane.rank()) continue;
      int rank = plane.rank();
      EXPECT_EQ(::write(sockets[peer].get(), &rank, sizeof(rank)), sizeof(rank));
      EXPECT_EQ(::read(sockets[peer].get(), &rank, sizeof(rank)), sizeof(rank));
      EXPECT_EQ(rank, members[peer]);
    }
    EXPECT_THAT(listening_sockets(), testing::IsEmpty());
  }));
}

TEST(Spinning, EndsUnderAQuotaOfLessThanACoreARank) {
  const auto group = ControlGroup::with_cores(1.5);
  if (!group.works() || cpu_quota()) GTEST_SKIP() << "needs root, and no CPU quota of its own";
  for (const int ranks : {1, 2}) {
    EXPECT_TRUE(on_ranks(ranks, [&](ControlPlane& plane) {
      EXPECT_TRUE(spinning_is_free(plane));
      group.enter();
      EXPECT_EQ(spinning_is_free(plane), ranks == 1);
    }));
  }
}

}  // namespace
}  // namespace limber::test
