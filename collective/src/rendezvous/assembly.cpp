#include "assembly.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "link/handshake.hpp"
#include "link/node_address.hpp"
#include "rendezvous.hpp"

namespace limber {
namespace {

using Kind = GroupFailure::Kind;

// A rank that is told to stop waits this long for its peers, so that they can stop together.
constexpr Seconds kCancelGrace{2};
constexpr Seconds kFirstPause{0.0001};
constexpr Seconds kBriefPause{0.001};  // which is no sign of trouble
constexpr Seconds kPollInterval{0.02};
constexpr Seconds kRemindAfter{10};
// Rank 0's deadline comes first, because only it knows who is missing.
constexpr Seconds kJoinerSlack{5};

struct Hello {
  int size = 0;
  std::string node;
  std::string address;
  std::uint16_t port = 0;  // where it waits for its node's ranks, should it lead them
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, size, node, address, port)

struct Welcome {
  std::uint64_t generation = 0;
  std::vector<int> leaders;
  std::vector<std::string> addresses;
  std::vector<std::uint16_t> ports;
  double heartbeat_timeout = 0;
  double collective_timeout = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Welcome, generation, leaders, addresses, ports,
                                   heartbeat_timeout, collective_timeout)

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t kMostNamed = 32;
  const std::size_t named = std::min(ranks.size(), kMostNamed);
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.data(), ranks.data() + named, ", "),
                     named < ranks.size() ? fmt::format(" and {} more", ranks.size() - named) : "");
}

class Assembly {
 public:
  Assembly(const GroupOptions& options, Transport& transport, const Logger& log)
      : options_(options), transport_(transport), log_(log) {}

  TreePlace run() {
    try {
      options_.rank == 0 ? gather_ranks() : join();
      transport_.stop_listening();
      return std::move(place_);
    } catch (const GroupFailure& failure) {
      if (place_.parent) transport_.send(*place_.parent, to_frame(failure));
      for (const auto& [rank, link] : place_.children) transport_.send(link, to_frame(failure));
      transport_.shut_down(deadline_after(Seconds(1)));
      throw;
    }
  }

 private:
  [[nodiscard]] bool expired() const { return Clock::now() > deadline_; }

  void note_awake() {
    const Seconds gap = Clock::now() - std::exchange(last_awake_, Clock::now());
    was_frozen_ = was_frozen_ || gap > options_.timeouts.heartbeat + kPollInterval * 10;
  }

  bool reminder_due() { return Clock::now() > reminder_ && !std::exchange(reminded_, true); }

  // Waits briefly for an event, and throws a failure that a peer reports.
  std::optional<LinkEvent> poll(Seconds interval = kPollInterval) {
    if (!give_up_ && options_.cancelled()) give_up_ = deadline_after(kCancelGrace);
    if (give_up_ && Clock::now() > *give_up_) {
      throw GroupFailure(Kind::kCancelled, fmt::format("rank {} was told to stop before all ranks "
                                                       "had joined",
                                                       options_.rank));
    }
    auto event = transport_.next(deadline_after(interval));
    note_awake();
    if (carries(event, Frame::Kind::kFailure)) throw to_failure(event->frame);
    if (!event && interval >= kBriefPause && options_.overtaken()) {
      throw GroupFailure(Kind::kPeerLost, "the job's ranks changed while they were linking up");
    }
    return event;
  }

  static bool carries(const std::optional<LinkEvent>& event, Frame::Kind kind) {
    return event && event->kind == LinkEvent::Kind::kFrame && event->frame.kind == kind;
  }

  [[nodiscard]] std::vector<int> absent(std::vector<int> expected) const {
    std::erase_if(expected, [this](int rank) { return place_.children.contains(rank); });
    return expected;
  }

  [[noreturn]] void throw_late(const std::vector<int>& ranks, std::string_view detail = "") const {
    throw GroupFailure(Kind::kPeerLost,
                       fmt::format("{} of {} did not join within {} s{}", name_ranks(ranks),
                                   options_.size, options_.timeouts.start.count(), detail));
  }

  [[nodiscard]] std::string own_address(LinkId link) const {
    return options_.interface.empty() ? transport_.local_address(link)
                                      : interface_address(options_.interface);
  }

  void gather_ranks() {
    RendezvousListener listener(options_, transport_);
    std::vector<int> others;
    for (int rank = 1; rank < options_.size; ++rank) others.push_back(rank);
    std::vector<Hello> hellos(options_.size);
    hellos[0].node = node_identity();
    Seconds pause = kFirstPause;
    while (place_.children.size() < others.size()) {
      if (expired()) throw_late(absent(others));
      if (reminder_due()) log_.info("waiting for {} to join", name_ranks(absent(others)));
      const auto event = poll(pause);
      if (!event) {
        pause = std::min(pause * 1.3, kPollInterval);
        listener.keep_published();
      } else if (carries(event, Frame::Kind::kHello)) {
        admit(*event, hellos);
      } else if (event->kind == LinkEvent::Kind::kClosed) {
        std::erase_if(place_.children, [&](const auto& c) { return c.second == event->link; });
      }
    }
    welcome_all(hellos);
  }

  void admit(const LinkEvent& event, std::vector<Hello>& hellos) {
    const int rank = event.frame.rank;
    const auto hello = nlohmann::json::parse(event.frame.payload).get<Hello>();
    if (hello.size != options_.size || rank == 0 || rank >= options_.size) {
      const GroupFailure failure(
          Kind::kBadLaunch, fmt::format("replicas is {} on rank {}, but must be the same as rank "
                                        "0's, {}",
                                        hello.size, rank, options_.size));
      transport_.send(event.link, to_frame(failure));
      throw GroupFailure(failure);
    }
    if (place_.children.emplace(rank, event.link).second) {
      hellos[rank] = hello;
      return;
    }
    const std::string refusal = fmt::format("another process has joined as rank {} already", rank);
    log_.warn("{}; turning the second away", refusal);
    transport_.send(event.link, to_frame({Kind::kBadLaunch, refusal}));
    transport_.close(event.link);
  }

  void welcome_all(const std::vector<Hello>& hellos) {
    Welcome welcome{.generation = options_.generation,
                    .heartbeat_timeout = options_.timeouts.heartbeat.count(),
                    .collective_timeout = options_.timeouts.collective.count()};
    std::map<std::string, int> leader_of_node;
    std::string home_address = kLoopback;
    for (int rank = 0; rank < options_.size; ++rank) {
      const int leader = leader_of_node.emplace(hellos[rank].node, rank).first->second;
      if (leader != 0) home_address = own_address(place_.children.at(rank));
      welcome.leaders.push_back(leader);
      welcome.ports.push_back(hellos[rank].port);
    }
    for (int rank = 0; rank < options_.size; ++rank) {
      welcome.addresses.push_back(welcome.leaders[rank] == 0 ? home_address : hellos[rank].address);
    }
    const Frame frame{.kind = Frame::Kind::kRoster, .payload = nlohmann::json(welcome).dump()};
    for (int rank = 1; rank < options_.size; ++rank) {
      transport_.send(place_.children.at(rank), frame);
      if (welcome.leaders[rank] == 0 || welcome.leaders[rank] == rank) continue;
      transport_.close(place_.children.at(rank));
      place_.children.erase(rank);
    }
    adopt(welcome);
  }

  void adopt(const Welcome& welcome) {
    place_.roster = {.generation = welcome.generation,
                     .leaders = welcome.leaders,
                     .addresses = welcome.addresses,
                     .timeouts = {.start = options_.timeouts.start,
                                  .heartbeat = Seconds(welcome.heartbeat_timeout),
                                  .collective = Seconds(welcome.collective_timeout)}};
  }

  void join() {
    Seconds pause = kFirstPause;
    std::string obstacle = "it has published no address in " + options_.directory.string();
    std::map<std::string, std::size_t> attempts;  // by secret: each invitation's best host is first
    while (!expired()) {
      const auto invitation = find_invitation(options_);
      note_awake();
      // With no launch id to tell them apart, the rank 0 that it has found may be a later one.
      if (was_frozen_ && options_.launch_id.empty() && meets_in_directory(options_)) {
        throw GroupFailure(Kind::kPeerLost, "this rank was frozen while it waited for rank 0");
      }
      if (invitation) {
        const std::size_t attempt = attempts[invitation->secret]++;
        const std::string& host = invitation->hosts.at(attempt % invitation->hosts.size());
        try {
          enter(host, *invitation);
          return;
        } catch (const Unreachable& error) {
          obstacle = fmt::format("{}:{}: {}", host, invitation->port, error.what());
          if (attempt < invitation->hosts.size()) log_.debug("cannot reach rank 0 at {}", obstacle);
          place_ = {};
          transport_.stop_listening();
        }
      }
      if (reminder_due()) log_.info("waiting for rank 0 ({})", obstacle);
      poll(pause);
      pause = std::min(pause * 1.3, kPollInterval * 5);
    }
    throw_late({0}, fmt::format(" ({})", obstacle));
  }

  struct Unreachable : Error {
    using Error::Error;
  };

  // Waits for the parent's link to open, or for a frame on it. The rest is kept for later.
  LinkEvent await_parent(LinkEvent::Kind kind) {
    while (!expired()) {
      auto event = poll();
      if (!event) continue;
      if (event->link != place_.parent) {
        place_.backlog.push_back(std::move(*event));
      } else if (event->kind == kind) {
        return std::move(*event);
      } else if (event->kind == LinkEvent::Kind::kClosed) {
        throw Unreachable(event->reason);
      }
    }
    transport_.drop(*place_.parent);
    throw Unreachable("it did not answer");
  }

  void call(const std::string& host, std::uint16_t port, const std::string& secret) {
    place_.parent = transport_.connect(host, port, secret);
    await_parent(LinkEvent::Kind::kOpened);
  }

  void greet(const Hello& hello) {
    transport_.send(*place_.parent, {.kind = Frame::Kind::kHello,
                                     .rank = options_.rank,
                                     .payload = nlohmann::json(hello).dump()});
  }

  void enter(const std::string& host, const Invitation& invitation) {
    call(host, invitation.port, invitation.secret);
    deadline_ = std::max(deadline_, deadline_after(options_.timeouts.start + kJoinerSlack));
    greet({.size = options_.size,
           .node = node_identity(),
           .address = own_address(*place_.parent),
           .port = transport_.listen(kLoopback, 0, invitation.secret)});
    const Frame reply = await_parent(LinkEvent::Kind::kFrame).frame;
    const auto welcome = nlohmann::json::parse(reply.payload).get<Welcome>();
    adopt(welcome);

    // Everyone has joined, so whoever is slow from here on is frozen.
    deadline_ = deadline_after(place_.roster.timeouts.heartbeat);
    const int leader = welcome.leaders.at(options_.rank);
    if (leader == options_.rank) {
      gather_node();
    } else if (leader != 0) {
      transport_.close(*place_.parent);
      try {
        call(kLoopback, welcome.ports.at(leader), invitation.secret);
      } catch (const Unreachable& error) {
        throw GroupFailure(Kind::kPeerLost,
                           fmt::format("rank {} was lost: {}", leader, error.what()));
      }
      greet({});
    }
  }

  void gather_node() {
    std::vector<int> expected;
    for (int rank = options_.rank + 1; rank < options_.size; ++rank) {
      if (place_.roster.leaders[rank] == options_.rank) expected.push_back(rank);
    }
    const auto sort_out = [this](LinkEvent event) {
      if (carries(event, Frame::Kind::kHello)) {
        place_.children[event.frame.rank] = event.link;
      } else {
        place_.backlog.push_back(std::move(event));
      }
    };
    for (LinkEvent& early : std::exchange(place_.backlog, {})) sort_out(std::move(early));
    while (!absent(expected).empty()) {
      if (expired()) {
        throw GroupFailure(Kind::kPeerLost,
                           name_ranks(absent(expected)) + " was lost while joining");
      }
      if (auto event = poll()) sort_out(std::move(*event));
      transport_.send(*place_.parent, {.kind = Frame::Kind::kHeartbeat});
    }
  }

  const GroupOptions& options_;
  Transport& transport_;
  const Logger& log_;
  Clock::time_point deadline_ = deadline_after(options_.timeouts.start);
  Clock::time_point reminder_ = deadline_after(kRemindAfter);
  bool reminded_ = false;
  std::optional<Clock::time_point> give_up_;
  Clock::time_point last_awake_ = Clock::now();
  bool was_frozen_ = false;
  TreePlace place_;
};

}  // namespace

TreePlace assemble(const GroupOptions& options, Transport& transport, const Logger& log) {
  if (!options.interface.empty()) interface_address(options.interface);  // fails early if unknown
  return Assembly(options, transport, log).run();
}

}  // namespace limber
