// usage: nodes_bench KIB ROUNDS [KIB ROUNDS]...
// Times step.reduce, Open MPI's allreduce and a socket copy, for bench/nodes. Rank n runs on the
// host at 10.0.0.n+1.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/descriptor.hpp"
#include "reduction_timer.hpp"

namespace limber::bench {
namespace {

// Moves the bytes that a reduction must, from each rank to the next, and sums nothing.
class SocketRing {
 public:
  explicit SocketRing(Job& job) : ranks_(job.replicas()), next_(tcp_socket()) {
    const Descriptor listener = tcp_socket();
    attach(::bind, listener, job.rank());
    ::listen(listener.get(), 1);
    job.group().barrier();
    attach(::connect, next_, (job.rank() + 1) % job.replicas());
    previous_ = Descriptor(::accept(listener.get(), nullptr, nullptr));
  }

  void copy(std::span<const std::byte> values) {
    const std::size_t bytes = values.size() * 2 * (ranks_ - 1) / ranks_;
    std::size_t sent = 0;
    std::size_t received = 0;
    while (sent < bytes || received < bytes) {
      const std::size_t before = sent + received;
      const std::size_t at = sent % values.size();
      if (const std::size_t size = std::min({bytes - sent, values.size() - at, inbox_.size()}))
        sent += moved(::send(next_.get(), &values[at], size, MSG_DONTWAIT));
      if (const std::size_t size = std::min(bytes - received, inbox_.size()))
        received += moved(::recv(previous_.get(), inbox_.data(), size, MSG_DONTWAIT));
      if (sent + received == before) ::sched_yield();
    }
  }

 private:
  static Descriptor tcp_socket() {
    Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
    const int yes = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
    ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    return socket;
  }

  static void attach(decltype(::connect) call, const Descriptor& socket, int rank) {
    const sockaddr_in address{AF_INET, htons(7000), {htonl(0x0A000001 + rank)}};
    if (call(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0)
      throw_system_error("link up the ring of sockets");
  }

  static std::size_t moved(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN)) throw Error("the socket copy failed");
    return std::max<ssize_t>(result, 0);
  }

  std::size_t ranks_;
  Descriptor next_, previous_;
  std::vector<std::byte> inbox_ = std::vector<std::byte>(256 << 10);
};

void compare(Job& job, std::span<const Trial> trials) {
  if (job.group().num_nodes() != job.replicas()) throw Error("each rank needs a host of its own");
  StepDriver driver(job, "bench", {.batch_size = 2 * job.replicas() + 1});  // unequal weights
  SocketRing ring(job);
  for (const auto [kib, rounds] : trials) {
    Gradients gradients(job, kib * kKiB, {.zero_on_advance = false});
    std::vector<float> plain(kib * kKiB);
    ReductionTimer time(plain.size());
    std::vector<double> limber, mpi, copy;
    for (int round = 0; round < rounds; ++round) {
      limber.push_back(time.limber(driver, gradients));
      mpi.push_back(time.mpi(plain));
      copy.push_back(time(plain, [&] { ring.copy(std::as_bytes(std::span(plain))); }));
    }
    driver.end_pass();
    job.log(R"({{"kib": {}, "limber": {}, "mpi": {}, "copy": {}}})", kib, median(limber),
            median(mpi), median(copy));
  }
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::bench::run_under_mpi(argc, argv, limber::bench::compare);
}
