#include <fmt/format.h>
#include <sched.h>

#include <thread>

#include "link/node_address.hpp"
#include "link/transport.hpp"
#include "support/process.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

void listen_where_ports_are_scarce() {
  constexpr std::uint16_t kFirst = 40000;
  constexpr std::uint16_t kLast = 40063;
  constexpr const char* kOutward = "127.0.0.2";
  LIMBER_NEEDS(::unshare(CLONE_NEWNET) == 0, "root, to make a network namespace");

  const std::string narrow =
      fmt::format("echo {} {} >/proc/sys/net/ipv4/ip_local_port_range", kFirst, kLast);
  ASSERT_EQ(run_command({"sh", "-c", "ip link set lo up && " + narrow}).status, 0);
  Transport others;
  for (std::uint16_t port = kFirst; port < kLast; ++port) others.listen(kOutward, port, "");

  Transport transport;
  const std::uint16_t port = transport.listen(kLoopback, 0, "");
  EXPECT_EQ(port, kLast);
  EXPECT_NO_THROW(transport.listen(kOutward, port, ""));
}

// On a thread, so that the namespace is its alone.
TEST(Ports, OneThatIsPickedForLoopbackCanBeOpenedOutwardLater) {
  std::jthread(listen_where_ports_are_scarce).join();
}

}  // namespace
}  // namespace limber::test
