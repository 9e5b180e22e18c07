#include "cluster/hosts.hpp"

#include <fcntl.h>
#include <sched.h>

#include "cluster/fixtures.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/descriptor.hpp"

namespace limber::test {
namespace {

constexpr int kNetworks = 2;

Arguments namespace_holder() {
  return {"unshare", "--net", "sh", "-c", "echo ready; exec sleep 600"};
}

Arguments inside(const Process& holder) {
  return {"nsenter", "--net", "--target", std::to_string(holder.pid())};
}

void run_ip(const Process& holder, const std::string& commands) {
  must_run(inside(holder) + Arguments{"sh", "-c", "echo \"$0\" | ip -batch -", commands});
}

}  // namespace

Hosts::Hosts(int count) : switches_(namespace_holder()) {
  switches_.await_output("ready");
  for (int network = 0; network < kNetworks; ++network) {
    run_ip(switches_, fmt::format("link add switch{} up type bridge", network));
  }
  for (int host = 0; host < count; ++host) {
    Process& holder = *hosts_.emplace_back(std::make_unique<Process>(namespace_holder()));
    holder.await_output("ready");
    for (int network = 0; network < kNetworks; ++network) {
      run_ip(switches_,
             fmt::format("link add port{0}-{1} up master switch{0} type veth peer eth{0} netns {2}",
                         network, host, holder.pid()));
      run_ip(holder, fmt::format("link set lo up\nlink set eth{0} up\n"
                                 "address add 10.{0}.0.{1}/24 dev eth{0}",
                                 network, host + 1));
    }
  }
  // The kernel may take a second to notice that a port has its carrier.
  const auto forwarding = [&] {
    return count_of(must_run(inside(switches_) + Arguments{"bridge", "link"}), "forwarding");
  };
  if (!in_time([&] { return forwarding() == count * kNetworks; })) {
    throw Error("the switches' ports did not come up");
  }
}

Arguments Hosts::on(int host) const {
  return inside(*hosts_.at(host));
}

void Hosts::enter(int host) const {
  const std::string path = fmt::format("/proc/{}/ns/net", hosts_.at(host)->pid());
  const Descriptor network(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (::setns(network.get(), CLONE_NEWNET) != 0) throw_system_error("enter " + path);
}

void Hosts::unplug(int host) const {
  for (int network = 0; network < kNetworks; ++network) {
    run_ip(switches_, fmt::format("link set port{}-{} nomaster", network, host));
  }
}

void Hosts::plug_in(int host) const {
  for (int network = 0; network < kNetworks; ++network) {
    run_ip(switches_, fmt::format("link set port{0}-{1} master switch{0}", network, host));
  }
}

void Hosts::drop_packets(int from, int to) const {
  for (int network = 0; network < kNetworks; ++network) {
    run_ip(*hosts_.at(from),
           fmt::format("neighbour replace 10.{0}.0.{1} lladdr 02:00:00:00:00:99 dev eth{0}",
                       network, to + 1));
  }
}

}  // namespace limber::test
