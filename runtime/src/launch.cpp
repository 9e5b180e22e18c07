#include "launch.hpp"

namespace limber {
namespace {

constexpr int kMaxReplicas = 16384;

Coordinator parse_coordinator(const std::string& text, const Variables& variables) {
  const std::size_t colon = text.rfind(':');
  require(colon != std::string::npos && colon > 0, "LIMBER_COORDINATOR", text, "be host:port");
  Coordinator coordinator{
      .host = text.substr(0, colon),
      .port = parse_number<std::uint16_t>("the port of LIMBER_COORDINATOR", text.substr(colon + 1)),
      .token = lookup(variables, "LIMBER_TOKEN").value_or("")};
  if (coordinator.host.starts_with('[') && coordinator.host.ends_with(']')) {
    coordinator.host = coordinator.host.substr(1, coordinator.host.size() - 2);
  }
  require(coordinator.port != 0, "the port of LIMBER_COORDINATOR", 0, "be from 1 to 65535");
  require(!coordinator.token.empty(), "LIMBER_TOKEN", "unset", "be set with LIMBER_COORDINATOR");
  return coordinator;
}

}  // namespace

GroupOptions read_launch(const Variables& variables) {
  GroupOptions launch;
  const auto rank = lookup(variables, "LIMBER_RANK");
  launch.rank = parse_number<int>("LIMBER_RANK", rank.value_or("0"));
  launch.size =
      parse_number<int>("LIMBER_REPLICAS", lookup(variables, "LIMBER_REPLICAS").value_or("1"));
  require(launch.size >= 1 && launch.size <= kMaxReplicas, "LIMBER_REPLICAS", launch.size,
          fmt::format("be from 1 to {}", kMaxReplicas));
  require(rank || launch.size == 1, "LIMBER_RANK", "unset",
          "be set when there are several replicas");
  require(launch.rank >= 0 && launch.rank < launch.size, "LIMBER_RANK", launch.rank,
          fmt::format("be at least 0 and below LIMBER_REPLICAS ({})", launch.size));
  launch.launch_id = lookup(variables, "LIMBER_LAUNCH_ID").value_or("");

  if (const auto directory = lookup(variables, "LIMBER_DIR")) {
    launch.directory = std::filesystem::absolute(*directory);
  }
  if (const auto coordinator = lookup(variables, "LIMBER_COORDINATOR")) {
    launch.coordinator = parse_coordinator(*coordinator, variables);
  }
  require(launch.size == 1 || launch.coordinator || !launch.directory.empty(), "LIMBER_DIR",
          "unset", fmt::format("be set so that {} replicas can find each other", launch.size));
  return launch;
}

}  // namespace limber
