#include "limber/collective/internal/reception.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "bulk_stream.hpp"
#include "link/handshake.hpp"
#include "link/node_address.hpp"
#include "link/transport.hpp"

namespace limber {
namespace {

// Silence is counted in this thread's own ticks, so that being suspended blames nobody.
constexpr int kTicksOfPatience = 20;

std::vector<std::string> hosts_for(const Contact& peer, const Contact& own) {
  // Nodes that differ only in their host name share one loopback.
  return peer.node == own.node || peer.hosts.empty() ? std::vector<std::string>{kLoopback}
                                                     : peer.hosts;
}

}  // namespace

class Reception::Impl {
 public:
  explicit Impl(Options options)
      : options_(std::move(options)),
        contact_{.id = random_token(),
                 .node = node_identity(),
                 .hosts = options_.interface.empty()
                              ? outward_addresses()
                              : std::vector{interface_address(options_.interface)},
                 .secret = random_token()} {
    contact_.port = transport_.listen(kLoopback, 0, contact_.secret);
    thread_ = std::jthread([this](const std::stop_token& stop) { serve(stop); });
  }

 private:
  friend class Reception;

  struct Peer {
    Contact contact;
    Reach reach = Reach::kUnknown;
    std::vector<LinkId> links;  // to each of its hosts, until one opens
    LinkId likeliest = 0;
    bool open = false;
    bool turned_away = false;
    int silent_ticks = 0;
  };
  struct Caller {
    std::string request;
    int silent_ticks = 0;
  };

  void serve(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { transport_.wake(); });
    const Seconds interval = options_.patience / kTicksOfPatience;
    for (auto next_tick = deadline_after(interval); !stop.stop_requested();) {
      std::optional<LinkEvent> event = transport_.next(next_tick);
      const bool ticks = Clock::now() >= next_tick;
      const bool wanted = ticks && !open_outward_ && options_.wanted_by_other_nodes();
      const std::scoped_lock lock(mutex_);
      if ((wanted || outward_asked_) && !open_outward_) open_outward();
      for (const LinkId link : std::exchange(unwanted_, {})) transport_.drop(link);
      if (event) event->kind == LinkEvent::Kind::kWoken ? call_all() : handle(*event);
      if (ticks) {
        next_tick = deadline_after(interval);
        tick();
      }
      has_knocks_ = std::ranges::any_of(
          callers_, [](const auto& caller) { return !caller.second.request.empty(); });
    }
  }

  void open_outward() {
    open_outward_ = true;
    for (const std::string& host : contact_.hosts) {
      try {
        transport_.listen(host, contact_.port, contact_.secret);
      } catch (const Error&) {
        continue;  // Callers try every host.
      }
    }
  }

  void call_all() {
    for (auto& [id, peer] : peers_) {
      if (peer.open) transport_.send(peer.links.front(), {.payload = request_});
      if (!peer.links.empty()) continue;
      for (const std::string& host : hosts_for(peer.contact, contact_)) {
        peer.links.push_back(transport_.connect(host, peer.contact.port, peer.contact.secret));
      }
      peer.likeliest = peer.links.front();
      peer.turned_away = false;
    }
  }

  void hang_up(Peer& peer) {
    for (const LinkId link : std::exchange(peer.links, {})) transport_.drop(link);
    peer.open = false;
  }

  void tick() {
    for (auto& [id, peer] : peers_) {
      if (++peer.silent_ticks < kTicksOfPatience) continue;
      peer.silent_ticks = 0;
      peer.reach = Reach::kSilent;
      hang_up(peer);  // TCP would retry ever more rarely
    }
    call_all();
    for (auto& [link, caller] : callers_) {
      if (++caller.silent_ticks == kTicksOfPatience) transport_.drop(link);
    }
    std::erase_if(callers_, [](const auto& caller) {
      return caller.second.silent_ticks >= kTicksOfPatience;
    });
    senders_.remove_if([](const Sender& sender) { return sender.done.load(); });
  }

  void handle(const LinkEvent& event) {
    for (auto& [id, peer] : peers_) {
      if (std::ranges::count(peer.links, event.link) > 0) return hear(peer, event);
    }
    if (event.kind != LinkEvent::Kind::kFrame || !transport_.has(event.link)) {
      callers_.erase(event.link);
    } else if (event.frame.kind == Frame::Kind::kHello) {
      send_offer(transport_.release(event.link), event.frame.payload);
    } else {
      callers_[event.link] = {event.frame.payload};
      transport_.send(event.link, {});
    }
  }

  void hear(Peer& peer, const LinkEvent& event) {
    if (event.kind == LinkEvent::Kind::kClosed) {
      // Another of its addresses may well be one of this node's too, and refuse for that reason.
      if (event.link == peer.likeliest || peer.open) peer.turned_away = event.by_peer;
      std::erase(peer.links, event.link);
      peer.open = false;
      if (!peer.turned_away || !peer.links.empty()) return;
      peer.reach = Reach::kGone;
      peer.silent_ticks = 0;
      return;
    }
    if (event.kind == LinkEvent::Kind::kOpened) {
      std::erase(peer.links, event.link);
      hang_up(peer);
      peer.links = {event.link};
      peer.open = true;
      transport_.send(event.link, {.payload = request_});
    }
    peer.reach = Reach::kAnswers;
    peer.silent_ticks = 0;
  }

  struct Sender {
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  void send_offer(Descriptor socket, const std::string& name) {
    if (!offered_ || name != offer_name_) return;
    Sender& sender = senders_.emplace_back();
    sender.thread = std::jthread([&sender, patience = options_.patience, parts = offered_,
                                  own = std::move(socket)](std::stop_token stop) mutable {
      try {
        BulkStream(std::move(own), patience, std::move(stop)).write(*parts);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the receiver reports it
      }
      parts.reset();
      sender.done = true;
    });
  }

  const Options options_;
  Contact contact_;
  Transport transport_;
  bool open_outward_ = false;
  std::atomic<bool> has_knocks_ = false;

  std::mutex mutex_;
  bool outward_asked_ = false;
  std::map<std::string, Peer> peers_;
  std::vector<LinkId> unwanted_;
  std::string request_;
  std::map<LinkId, Caller> callers_;
  std::string offer_name_;
  std::shared_ptr<const Parts> offered_;
  std::list<Sender> senders_;
  std::jthread thread_;
};

Reception::Reception(Options options) : impl_(std::make_unique<Impl>(std::move(options))) {}
Reception::~Reception() = default;

const Contact& Reception::contact() const {
  return impl_->contact_;
}

void Reception::open_to_other_nodes() {
  const std::scoped_lock lock(impl_->mutex_);
  impl_->outward_asked_ = true;
  impl_->transport_.wake();
}

void Reception::watch(const std::vector<Contact>& peers) {
  const std::scoped_lock lock(impl_->mutex_);
  for (const auto& [id, peer] : std::exchange(impl_->peers_, {})) {
    impl_->unwanted_.insert(impl_->unwanted_.end(), peer.links.begin(), peer.links.end());
  }
  for (const Contact& peer : peers) {
    if (peer.id != contact().id) impl_->peers_[peer.id] = {peer};
    impl_->outward_asked_ = impl_->outward_asked_ || peer.node != contact().node;
  }
  impl_->request_.clear();
  impl_->transport_.wake();
}

Reach Reception::reach(const std::string& id) const {
  const std::scoped_lock lock(impl_->mutex_);
  return id == contact().id ? Reach::kAnswers : impl_->peers_.at(id).reach;
}

void Reception::knock(std::string request) {
  const std::scoped_lock lock(impl_->mutex_);
  if (std::exchange(impl_->request_, std::move(request)) != impl_->request_) {
    impl_->transport_.wake();
  }
}

std::vector<std::string> Reception::knocks() const {
  const std::scoped_lock lock(impl_->mutex_);
  std::vector<std::string> requests;
  for (const auto& [link, caller] : impl_->callers_) {
    if (!caller.request.empty()) requests.push_back(caller.request);
  }
  return requests;
}

bool Reception::has_knocks() const {
  return impl_->has_knocks_.load(std::memory_order_relaxed);
}

void Reception::offer(std::string name, std::shared_ptr<const Parts> parts) {
  const std::scoped_lock lock(impl_->mutex_);
  impl_->offer_name_ = std::move(name);
  impl_->offered_ = std::move(parts);
}

Reception::Parts Reception::fetch(const Contact& peer, const std::string& name) const {
  const Seconds patience = impl_->options_.patience;
  Transport transport;
  const std::vector<std::string> hosts = hosts_for(peer, contact());
  for (const std::string& host : hosts) transport.connect(host, peer.port, peer.secret);
  const auto deadline = deadline_after(patience);
  for (std::size_t left = hosts.size(); left > 0; --left) {
    const std::optional<LinkEvent> event = transport.next(deadline);
    if (!event || event->kind != LinkEvent::Kind::kOpened) continue;
    BulkStream stream(transport.release(event->link), patience);
    stream.write(encode({.kind = Frame::Kind::kHello, .payload = name}));
    return stream.read_parts();
  }
  throw Error("it does not answer");
}

}  // namespace limber
