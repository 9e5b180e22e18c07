#include "transport.hpp"

#include <fmt/format.h>

#include <array>
#include <deque>
#include <list>
#include <map>
#include <tuple>
#include <utility>  // Boost 1.74's Asio needs it first

#include <boost/asio/connect.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "handshake.hpp"
#include "limber/base/internal/keep_from_children.hpp"

namespace limber {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::seconds kHandshakeTimeout{5};
constexpr std::chrono::milliseconds kAcceptRetry{50};
// Strangers cannot use up the descriptors. A real rank that is turned away calls again.
constexpr std::size_t kMaxStrangers = 256;

struct Link {
  Link(asio::io_context& io, LinkId link_id, Handshake::Role role, const std::string& secret)
      : id(link_id),
        outgoing(role == Handshake::Role::kCaller),
        socket(io),
        timer(io),
        handshake(role, secret) {}

  [[nodiscard]] bool trusted() const { return handshake.expected_bytes() == 0; }

  LinkId id;
  bool outgoing;
  tcp::socket socket;
  asio::steady_timer timer;
  Handshake handshake;
  std::string greeting;  // the part of a handshake message that has arrived
  FrameParser parser;
  std::array<char, 65536> inbox{};
  std::deque<std::string> outbox;
  std::size_t sent = 0;  // of outbox.front()
  bool closing = false;
  bool heard = false;
};
using LinkPtr = std::shared_ptr<Link>;

// A listener answers a wrong proof by hanging up.
std::string why_closed(const Link& link, error_code error) {
  if (error != asio::error::eof) return error.message();
  return link.outgoing && link.heard && !link.trusted()
             ? "it refused this rank's secret; LIMBER_TOKEN or the launch id may differ"
             : "its connection closed";
}

}  // namespace

struct Transport::Impl {
  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_running{io.get_executor()};
  std::list<std::shared_ptr<tcp::acceptor>> acceptors;
  std::map<LinkId, LinkPtr> links;
  std::list<LinkId> strangers;
  std::deque<LinkEvent> events;
  LinkId last_id = 0;

  [[nodiscard]] LinkPtr find(LinkId id) const {
    const auto found = links.find(id);
    return found == links.end() ? nullptr : found->second;
  }

  LinkPtr add_link(Handshake::Role role, const std::string& secret) {
    auto link = std::make_shared<Link>(io, ++last_id, role, secret);
    links[link->id] = link;
    link->timer.expires_after(kHandshakeTimeout);
    link->timer.async_wait([this, link](error_code cancelled) {
      if (!cancelled && !link->trusted()) end(link, "it did not answer");
    });
    return link;
  }

  void accept(const std::shared_ptr<tcp::acceptor>& acceptor, const std::string& secret) {
    acceptor->async_accept([this, acceptor, secret](error_code error, tcp::socket socket) {
      if (!acceptor->is_open()) return;
      if (error) {
        auto pause = std::make_shared<asio::steady_timer>(io, kAcceptRetry);
        pause->async_wait(
            [this, pause, acceptor, secret](error_code) { accept(acceptor, secret); });
        return;
      }
      if (strangers.size() >= kMaxStrangers) end(find(strangers.front()), "");
      const LinkPtr link = add_link(Handshake::Role::kListener, secret);
      strangers.push_back(link->id);
      link->socket = std::move(socket);
      begin(link);
      accept(acceptor, secret);
    });
  }

  void begin(const LinkPtr& link) {
    error_code ignored;
    std::ignore = link->socket.set_option(tcp::no_delay(true), ignored);
    keep_from_children(link->socket.native_handle());
    enqueue(link, link->handshake.opening());
    read(link);
  }

  void read(const LinkPtr& link) {
    link->socket.async_read_some(asio::buffer(link->inbox),
                                 [this, link](error_code error, std::size_t count) {
                                   if (!links.contains(link->id)) return;
                                   if (error) {
                                     end(link, why_closed(*link, error), error);
                                     return;
                                   }
                                   try {
                                     if (!link->closing) receive(link, {link->inbox.data(), count});
                                     read(link);
                                   } catch (const Error& refusal) {
                                     end(link, refusal.what());
                                   }
                                 });
  }

  void receive(const LinkPtr& link, std::string_view bytes) {
    link->heard = true;
    while (!link->trusted()) {
      const std::size_t missing = link->handshake.expected_bytes() - link->greeting.size();
      link->greeting.append(bytes.substr(0, missing));
      if (bytes.size() < missing) return;
      bytes.remove_prefix(missing);
      enqueue(link, link->handshake.advance(std::exchange(link->greeting, {})));
      if (!link->trusted()) continue;
      link->timer.cancel();
      strangers.remove(link->id);
      if (link->outgoing) events.push_back({LinkEvent::Kind::kOpened, link->id});
    }
    link->parser.feed(bytes);
    while (auto frame = link->parser.next()) {
      events.push_back({LinkEvent::Kind::kFrame, link->id, std::move(*frame)});
    }
  }

  void enqueue(const LinkPtr& link, std::string bytes) {
    if (bytes.empty()) return;
    link->outbox.push_back(std::move(bytes));
    if (link->outbox.size() == 1) write(link);
  }

  // A failed write is left for the reader to report, after the frames that did arrive.
  void write(const LinkPtr& link) {
    if (link->outbox.empty()) {
      error_code ignored;
      if (link->closing) {
        std::ignore = link->socket.shutdown(tcp::socket::shutdown_send, ignored);
      }
      return;
    }
    link->socket.async_write_some(asio::buffer(link->outbox.front()) + link->sent,
                                  [this, link](error_code error, std::size_t count) {
                                    if (error) return;
                                    link->sent += count;
                                    if (link->sent == link->outbox.front().size()) {
                                      link->outbox.pop_front();
                                      link->sent = 0;
                                    }
                                    write(link);
                                  });
  }

  void close(const LinkPtr& link) {
    link->closing = true;
    forget_events(link->id);
    if (!link->trusted()) {
      end(link, "");
    } else if (link->outbox.empty()) {
      write(link);
    }
  }

  void forget_events(LinkId id) {
    std::erase_if(events, [id](const LinkEvent& event) { return event.link == id; });
  }

  void end(const LinkPtr& link, const std::string& reason, error_code cause = {}) {
    if (links.erase(link->id) == 0) return;
    strangers.remove(link->id);
    error_code ignored;
    std::ignore = link->socket.close(ignored);
    link->timer.cancel();
    if (!link->closing && (link->outgoing || link->trusted())) {
      const bool by_peer = cause == asio::error::eof || cause == asio::error::connection_reset ||
                           cause == asio::error::connection_refused;
      events.push_back({LinkEvent::Kind::kClosed, link->id, {}, reason, by_peer});
    }
  }
};

Transport::Transport() : impl_(std::make_unique<Impl>()) {}
Transport::~Transport() = default;

std::uint16_t Transport::listen(const std::string& address, std::uint16_t port,
                                const std::string& secret) {
  try {
    tcp::endpoint endpoint(asio::ip::make_address(address), port);
    // Picked for one address, the port might be a connection's on another. This one never listens.
    tcp::acceptor reservation(impl_->io, endpoint.protocol());
    if (port == 0) {
      reservation.bind({endpoint.protocol(), 0});
      reservation.set_option(tcp::acceptor::reuse_address(true));
      endpoint.port(reservation.local_endpoint().port());
    }
    const auto acceptor = std::make_shared<tcp::acceptor>(impl_->io, endpoint);
    keep_from_children(acceptor->native_handle());
    impl_->acceptors.push_back(acceptor);
    impl_->accept(acceptor, secret);
    return acceptor->local_endpoint().port();
  } catch (const boost::system::system_error& error) {
    throw Error(fmt::format("cannot listen on {}:{}: {}", address, port, error.code().message()));
  }
}

void Transport::stop_listening() {
  error_code ignored;
  for (const auto& acceptor : impl_->acceptors) std::ignore = acceptor->close(ignored);
  impl_->acceptors.clear();
  while (!impl_->strangers.empty()) drop(impl_->strangers.front());
}

LinkId Transport::connect(const std::string& host, std::uint16_t port, const std::string& secret) {
  error_code error;
  const auto endpoints =
      tcp::resolver(impl_->io).resolve(host, std::to_string(port), tcp::resolver::flags(), error);
  const LinkPtr link = impl_->add_link(Handshake::Role::kCaller, secret);
  if (error) {
    impl_->end(link, error.message());
    return link->id;
  }
  asio::async_connect(link->socket, endpoints,
                      [impl = impl_.get(), link](error_code refusal, const tcp::endpoint&) {
                        if (refusal) {
                          impl->end(link, refusal.message(), refusal);
                        } else if (impl->links.contains(link->id)) {
                          impl->begin(link);
                        }
                      });
  return link->id;
}

void Transport::send(LinkId link, const Frame& frame) {
  if (const LinkPtr open = impl_->find(link); open && !open->closing) {
    impl_->enqueue(open, encode(frame));
  }
}

void Transport::close(LinkId link) {
  impl_->forget_events(link);
  if (const LinkPtr open = impl_->find(link)) impl_->close(open);
}

void Transport::drop(LinkId link) {
  if (const LinkPtr open = impl_->find(link)) impl_->end(open, "");
  impl_->forget_events(link);
}

Descriptor Transport::release(LinkId link) {
  const LinkPtr open = impl_->find(link);
  error_code ignored;
  Descriptor socket(open ? open->socket.release(ignored) : -1);
  drop(link);
  return socket;
}

bool Transport::has(LinkId link) const {
  return impl_->links.contains(link);
}

void Transport::shut_down(Clock::time_point deadline) {
  stop_listening();
  for (const auto& [id, link] : std::map(impl_->links)) impl_->close(link);
  while (!impl_->links.empty() && impl_->io.run_one_until(deadline) > 0) {
  }
}

std::string Transport::local_address(LinkId link) const {
  const LinkPtr open = impl_->find(link);
  if (!open) return "";
  error_code ignored;
  const auto address = open->socket.local_endpoint(ignored).address();
  if (address.is_v6() && address.to_v6().is_v4_mapped()) {
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).to_string();
  }
  return address.to_string();
}

bool Transport::take_heard(LinkId link) {
  const LinkPtr open = impl_->find(link);
  return open && std::exchange(open->heard, false);
}

std::optional<LinkEvent> Transport::next(Clock::time_point deadline) {
  while (impl_->events.empty()) {
    if (impl_->io.run_one_until(deadline) == 0) return std::nullopt;
  }
  LinkEvent event = std::move(impl_->events.front());
  impl_->events.pop_front();
  return event;
}

void Transport::wake() {
  asio::post(impl_->io, [impl = impl_.get()] { impl->events.emplace_back(); });
}

}  // namespace limber
