#include "node_address.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"

namespace limber {
namespace {

struct Interface {
  std::string name;
  std::string address;
  bool loopback = false;
  bool ipv6 = false;
};

// IPv4 first. Link-local IPv6 addresses mean nothing on another host.
std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      std::array<char, NI_MAXHOST> text{};
      const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      ::getnameinfo(entry->ifa_addr, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
      const std::string address = text.data();
      if ((entry->ifa_flags & IFF_UP) == 0 || address.starts_with("fe80:")) continue;
      found.push_back(
          {entry->ifa_name, address, (entry->ifa_flags & IFF_LOOPBACK) != 0, family == AF_INET6});
    }
  }
  return found;
}

std::string default_route_interface() {
  // Each line is "interface<TAB>destination<TAB>…".
  const std::string routes = read_small_file("/proc/net/route", 64 << 20).value_or("");
  for (std::size_t start = routes.find('\n'); start != std::string::npos;
       start = routes.find('\n', start + 1)) {
    const std::size_t tab = routes.find('\t', start);
    if (tab != std::string::npos && routes.compare(tab, 10, "\t00000000\t") == 0) {
      return routes.substr(start + 1, tab - start - 1);
    }
  }
  return "";
}

}  // namespace

std::string node_identity() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  std::error_code no_proc;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", no_proc);
  const std::string boot = read_small_file("/proc/sys/kernel/random/boot_id").value_or("");
  return fmt::format("{} {} {}", name.data(), boot.substr(0, boot.find('\n')), network);
}

std::string interface_address(const std::string& interface) {
  std::set<std::string> names;
  for (const Interface& candidate : interfaces()) {
    if (candidate.name == interface) return candidate.address;
    names.insert(candidate.name);
  }
  throw UsageError(fmt::format("network.interface is \"{}\", but must be one of: {}", interface,
                               fmt::join(names, ", ")));
}

std::vector<std::string> outward_addresses() {
  std::vector<Interface> candidates = interfaces();
  const std::string preferred = default_route_interface();
  std::ranges::stable_partition(candidates,
                                [&](const Interface& i) { return i.name == preferred; });
  std::vector<std::string> addresses;
  for (const Interface& candidate : candidates) {
    if (!candidate.loopback) addresses.push_back(candidate.address);
  }
  return addresses;
}

std::string any_address() {
  const auto outward_ipv6 = [](const Interface& i) { return i.ipv6 && !i.loopback; };
  return std::ranges::any_of(interfaces(), outward_ipv6) ? "::" : "0.0.0.0";
}

}  // namespace limber
