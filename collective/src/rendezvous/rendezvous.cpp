#include "rendezvous.hpp"

#include <nlohmann/json.hpp>

#include "limber/base/internal/files.hpp"
#include "link/handshake.hpp"
#include "link/node_address.hpp"

namespace limber {
namespace {

std::filesystem::path address_file(const GroupOptions& options) {
  return options.directory / "rendezvous.json";
}

// Holds the nonce of the launch whose rank 0 is wanted from another node.
std::filesystem::path request_file(const GroupOptions& options) {
  return options.directory / "rendezvous.remote";
}

// Ranks of different launches hold different keys, even with one token.
std::string coordinator_secret(const GroupOptions& options) {
  return options.coordinator->token + '\n' + options.launch_id;
}

std::string listening_address(const GroupOptions& options) {
  if (!meets_in_directory(options)) {
    const std::string& host = options.coordinator->host;
    if (host == "localhost") return kLoopback;
    if (host.starts_with("127.") || host == "::1") return host;
    return any_address();
  }
  return options.interface.empty() ? any_address() : interface_address(options.interface);
}

}  // namespace

bool meets_in_directory(const GroupOptions& options) {
  return !options.coordinator || options.coordinator->port == 0;
}

RendezvousListener::RendezvousListener(const GroupOptions& options, Transport& transport)
    : options_(options), transport_(transport), secret_(random_token()), nonce_(random_token()) {
  if (!meets_in_directory(options)) {
    transport.listen(listening_address(options), options.coordinator->port,
                     coordinator_secret(options));
  } else {
    local_port_ = transport.listen(kLoopback, 0, secret_);
    publish();
  }
}

RendezvousListener::~RendezvousListener() {
  transport_.stop_listening();
  if (!meets_in_directory(options_)) return;
  try {
    // A launch that replaced this one while it was frozen keeps its files.
    if (read_small_file(address_file(options_)).value_or("").find(nonce_) == std::string::npos) {
      return;
    }
    std::filesystem::remove(address_file(options_));
    std::filesystem::remove(request_file(options_));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a stale file does no harm
  }
}

void RendezvousListener::keep_published() {
  if (!meets_in_directory(options_)) return;
  // Rank 0 of an earlier launch may wake up late and publish over this one.
  const auto published =
      nlohmann::json::parse(read_small_file(address_file(options_)).value_or(""), nullptr, false);
  if (!published.is_object() ||
      published.value("generation", nlohmann::json(0)) < options_.generation) {
    publish();
  }
  admit_other_nodes();
}

void RendezvousListener::admit_other_nodes() {
  if (outward_ || read_small_file(request_file(options_)) != nonce_) return;
  const std::string address = listening_address(options_);
  outward_ = {.hosts = options_.interface.empty() ? outward_addresses() : std::vector{address},
              .port = transport_.listen(address, 0, secret_)};
  // Nodes that differ only in their host name share one loopback.
  if (outward_->hosts.empty()) outward_->hosts.emplace_back(kLoopback);
  publish();
}

void RendezvousListener::publish() const {
  nlohmann::json json = {{"launch_id", options_.launch_id},
                         {"generation", options_.generation},
                         {"nonce", nonce_},
                         {"node", node_identity()},
                         {"secret", secret_},
                         {"local_port", local_port_}};
  if (outward_) json.update({{"hosts", outward_->hosts}, {"port", outward_->port}});
  replace_file(address_file(options_), json.dump(1), {.durable = false, .owner_only = true});
}

std::optional<Invitation> find_invitation(const GroupOptions& options) {
  if (!meets_in_directory(options)) {
    return Invitation{
        {options.coordinator->host}, options.coordinator->port, coordinator_secret(options)};
  }
  const std::optional<std::string> text = read_small_file(address_file(options));
  if (!text) return std::nullopt;
  try {
    const auto json = nlohmann::json::parse(*text);
    if (json.at("launch_id") != options.launch_id) return std::nullopt;
    if (json.at("node") == node_identity()) {
      return Invitation{{kLoopback}, json.at("local_port"), json.at("secret")};
    }
    if (json.contains("hosts")) {
      Invitation invitation{json.at("hosts"), json.at("port"), json.at("secret")};
      if (options.coordinator) {
        invitation.hosts.insert(invitation.hosts.begin(), options.coordinator->host);
      }
      return invitation.hosts.empty() ? std::nullopt : std::optional(invitation);
    }
    const std::string nonce = json.at("nonce");
    if (read_small_file(request_file(options)) != nonce) {
      replace_file(request_file(options), nonce, {.durable = false});
    }
  } catch (const nlohmann::json::exception&) {  // NOLINT(bugprone-empty-catch)
    // Damaged by a crash, since it is not synced. Rank 0 is about to replace it.
  }
  return std::nullopt;
}

}  // namespace limber
