// Who can reach a job's control port, and what crosses it.

#include <arpa/inet.h>
#include <poll.h>

#include <set>
#include <sstream>

#include "faults/fixture.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/descriptor.hpp"
#include "link/frame.hpp"
#include "link/handshake.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

constexpr int kPatienceMilliseconds = static_cast<int>(kPatience.count() * 1000);

Descriptor loopback_socket(decltype(::connect) attach, int port) {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address{.sin_family = AF_INET,
                            .sin_port = htons(static_cast<std::uint16_t>(port)),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw_system_error("attach a socket");
  }
  return socket;
}

void await_readable(std::span<pollfd> sockets) {
  if (::poll(sockets.data(), sockets.size(), kPatienceMilliseconds) <= 0) throw Error("silence");
}

/// Some bytes, or none once the peer has closed.
std::string receive(const Descriptor& socket) {
  std::array ready{pollfd{socket.get(), POLLIN}};
  await_readable(ready);
  std::string bytes(65536, '\0');
  bytes.resize(std::max<ssize_t>(0, ::recv(socket.get(), bytes.data(), bytes.size(), 0)));
  return bytes;
}

void transmit(const Descriptor& socket, std::string_view bytes) {
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::string receive_until_dropped(const Descriptor& socket) {
  std::string all;
  for (std::string part; !(part = receive(socket)).empty();) all += part;
  return all;
}

/// The local addresses, as /proc shows them, of the TCP sockets on which a process listens.
std::vector<std::string> listening_addresses(pid_t pid) {
  std::set<std::string> owned;
  std::error_code closed;
  for (const auto& entry : fs::directory_iterator(fmt::format("/proc/{}/fd", pid))) {
    owned.insert(fs::read_symlink(entry, closed));
  }
  std::vector<std::string> addresses;
  std::istringstream table(read_file("/proc/net/tcp") + read_file("/proc/net/tcp6"));
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    const std::vector<std::string> fields{std::istream_iterator<std::string>(words), {}};
    if (fields.at(3) == "0A" && owned.contains("socket:[" + fields.at(9) + "]")) {
      addresses.push_back(fields[1].substr(0, fields[1].find(':')));
    }
  }
  return addresses;
}

/// Rank 0 of two, which waits for its peer.
class ControlPort : public Faults {
 protected:
  ControlPort() { await_file(address_file); }

  [[nodiscard]] std::string published(const std::string& key) const {
    const std::string text = read_file(address_file);
    const std::size_t begin = text.find_first_not_of("\": ", text.find(key) + key.size());
    return text.substr(begin, text.find_first_of("\",\n", begin) - begin);
  }

  [[nodiscard]] Descriptor call() const {
    return loopback_socket(::connect, std::stoi(published("local_port")));
  }

  /// Calls, and answers the challenge.
  [[nodiscard]] Descriptor call_with(const std::string& secret) const {
    Descriptor socket = call();
    transmit(socket, Handshake(Handshake::Role::kCaller, secret).advance(receive(socket)));
    return socket;
  }

  void expect_undisturbed() {
    EXPECT_EQ(start_rank(1, 2).wait(), 0);
    EXPECT_EQ(host.wait(), 0) << host.err();
  }

  const fs::path address_file = directory / "rendezvous.json";
  const std::string fatal_frame = encode(to_frame({GroupFailure::Kind::kPeerLost, "a report"}));
  Process host = start_rank(0, 2);
};

TEST_F(ControlPort, ListensOnLoopbackAndKeepsItsSecretPrivate) {
  EXPECT_THAT(listening_addresses(host.pid()), testing::ElementsAre("0100007F"));
  EXPECT_EQ(fs::status(address_file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(ControlPort, ClosesOnceAllHaveJoined) {
  Process peer([] { return run([](Job&) { hang(); }); }, as_rank(1, 2, directory));
  host.await_output("starting at");
  EXPECT_THAT(listening_addresses(host.pid()), testing::IsEmpty());
  EXPECT_THAT(listening_addresses(peer.pid()), testing::IsEmpty());
}

TEST_F(ControlPort, DropsGarbageAndSilence) {
  const Descriptor silent = call();
  const Descriptor halting = call();
  transmit(halting, "GET /");
  const Descriptor noisy = call();
  transmit(noisy, std::string(100'000, '\xff'));
  std::ignore = call();
  for (const Descriptor* stray : {&noisy, &silent, &halting}) {
    EXPECT_LE(receive_until_dropped(*stray).size(), 32U) << "more than the challenge";
  }
  expect_undisturbed();
}

TEST_F(ControlPort, ACrowdOfStraysKeepsNobodyOut) {
  std::vector<Descriptor> crowd(300);
  for (Descriptor& stray : crowd) stray = call();
  expect_undisturbed();
}

TEST_F(ControlPort, ObeysAFrameOnlyFromAHolderOfTheSecret) {
  const Descriptor unproved = call();
  transmit(unproved, fatal_frame + fatal_frame + fatal_frame);
  receive_until_dropped(unproved);
  const Descriptor wrong = call_with("another job's secret");
  transmit(wrong, fatal_frame);
  EXPECT_EQ(receive_until_dropped(wrong), "");
  ASSERT_TRUE(host.running()) << host.err();
  EXPECT_THAT(host.err(), Not(HasSubstr("a report")));

  const Descriptor right = call_with(published("secret"));
  transmit(right, fatal_frame);
  EXPECT_EQ(host.wait(), 75);
}

TEST_F(ControlPort, AProofCannotBeUsedTwice) {
  const Descriptor first = call();
  const std::string proof =
      Handshake(Handshake::Role::kCaller, published("secret")).advance(receive(first));
  const Descriptor second = call();
  receive(second);
  transmit(second, proof + fatal_frame);
  EXPECT_EQ(receive_until_dropped(second), "");
  expect_undisturbed();
}

TEST_F(ControlPort, RefusesAFramePastTheLimitByItsHeader) {
  const Descriptor peer = call_with(published("secret"));
  ASSERT_NE(receive(peer), "");
  transmit(peer, encode({.payload = std::string(kMaxPayloadBytes + 1, 'x')}).substr(0, 24));
  EXPECT_EQ(receive_until_dropped(peer), "");
  expect_undisturbed();
}

TEST_F(ControlPort, TheSecretNeverCrossesTheWire) {
  const std::string secret = published("secret");
  const Descriptor relay = loopback_socket(::bind, 0);
  sockaddr_in address{};
  socklen_t length = sizeof address;
  ASSERT_EQ(::listen(relay.get(), 1), 0);
  ASSERT_EQ(::getsockname(relay.get(), reinterpret_cast<sockaddr*>(&address), &length), 0);
  const std::string port = published("local_port");
  std::string text = read_file(address_file);
  text.replace(text.find(port, text.find("local_port")), port.size(),
               std::to_string(ntohs(address.sin_port)));
  write_file(address_file, text);

  Process peer = start_rank(1, 2);
  std::array caller{pollfd{relay.get(), POLLIN}};
  await_readable(caller);
  const std::array ends{Descriptor(::accept(relay.get(), nullptr, nullptr)),
                        loopback_socket(::connect, std::stoi(port))};
  std::array sockets{pollfd{ends[0].get(), POLLIN}, pollfd{ends[1].get(), POLLIN}};
  std::array<std::string, 2> heard;
  while (sockets[0].fd >= 0 || sockets[1].fd >= 0) {
    await_readable(sockets);
    for (const int from : {0, 1}) {
      if (sockets[from].revents == 0) continue;
      const std::string bytes = receive(ends[from]);
      heard[from] += bytes;
      transmit(ends[1 - from], bytes);
      if (!bytes.empty()) continue;
      ::shutdown(ends[1 - from].get(), SHUT_WR);
      sockets[from].fd = -1;
    }
  }
  EXPECT_EQ(peer.wait(), 0);
  EXPECT_EQ(host.wait(), 0);

  ASSERT_EQ(secret.size(), 32U);
  std::string raw;
  for (std::size_t at = 0; at < secret.size(); at += 2) {
    raw += static_cast<char>(std::stoi(secret.substr(at, 2), nullptr, 16));
  }
  EXPECT_THAT(heard, testing::Each(AllOf(HasSubstr("the end of the trainer"),
                                         Not(HasSubstr(secret.substr(0, 16))),
                                         Not(HasSubstr(raw.substr(0, 8))))));
}

}  // namespace
}  // namespace limber::test
