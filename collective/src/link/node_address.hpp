#pragma once

#include <string>
#include <vector>

namespace limber {

inline constexpr const char* kLoopback = "127.0.0.1";

/// Equal for processes on one node: one running kernel, host name and network namespace.
std::string node_identity();

/// The address of a network interface. Throws a UsageError that lists those there are.
std::string interface_address(const std::string& interface);

/// The addresses at which other nodes may reach this one, the likeliest first.
std::vector<std::string> outward_addresses();

/// The address that listens on every interface, for IPv6 too where the host has it.
std::string any_address();

}  // namespace limber
