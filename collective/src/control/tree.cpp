#include "tree.hpp"

#include <fmt/format.h>

namespace limber {
namespace {

// Silence is counted in this thread's own ticks, so a job that is suspended and continued as a
// whole blames nobody.
constexpr int kTicksPerTimeout = 20;
constexpr Seconds kFarewellTimeout{1};

}  // namespace

Tree::Tree(const GroupOptions& options, const Logger& log, Callbacks callbacks)
    : rank_(options.rank),
      callbacks_(std::move(callbacks)),
      place_(assemble(options, transport_, log)),
      stalls_(options.size) {
  if (place_.parent) {
    const int leader = roster().leaders.at(rank_);
    peers_[*place_.parent].rank = leader == rank_ ? 0 : leader;
  }
  for (const auto& [rank, link] : place_.children) peers_[link].rank = rank;
  thread_ = std::thread(&Tree::serve, this);
}

Tree::~Tree() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  transport_.wake();
  thread_.join();
}

void Tree::submit(Request request) {
  {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(std::move(request));
  }
  transport_.wake();
}

void Tree::serve() {
  const Seconds interval = roster().timeouts.heartbeat / kTicksPerTimeout;
  auto next_tick = deadline_after(interval);
  for (bool running = true; running;) {
    try {
      for (LinkEvent& event : std::exchange(place_.backlog, {})) handle(std::move(event));
      auto event = transport_.next(next_tick);
      if (!event) {
        next_tick = deadline_after(interval);
        tick();
      } else if (event->kind == LinkEvent::Kind::kWoken) {
        running = take_requests();
      } else {
        handle(std::move(*event));
      }
    } catch (const std::exception& error) {
      fail({GroupFailure::Kind::kPeerLost, fmt::format("rank {} failed: {}", rank_, error.what())});
      transport_.wake();  // the request to stop may have been among those just dropped
    }
  }
  transport_.shut_down(deadline_after(kFarewellTimeout));
}

bool Tree::take_requests() {
  std::unique_lock lock(mutex_);
  std::vector<Request> requests = std::exchange(requests_, {});
  const bool running = !stopping_;
  lock.unlock();
  for (Request& request : requests) {
    if (auto* frame = std::get_if<Frame>(&request)) {
      handle(std::move(*frame));
    } else if (!failed_) {
      const auto& operation = std::get<std::shared_ptr<detail::Operation>>(request);
      pending_[operation->id].own = operation;
      combine_if_complete(operation->id);
    }
  }
  return running;
}

void Tree::handle(LinkEvent event) {
  const auto peer = peers_.find(event.link);
  if (peer == peers_.end()) {
    transport_.drop(event.link);
  } else if (event.kind == LinkEvent::Kind::kFrame) {
    handle(std::move(event.frame));
  } else if (event.kind == LinkEvent::Kind::kClosed) {
    fail({GroupFailure::Kind::kPeerLost,
          fmt::format("rank {} was lost: {}", peer->second.rank, event.reason)});
  }
}

void Tree::handle(Frame frame) {
  const OperationId id = frame.id;
  if (frame.kind == Frame::Kind::kResult) {
    deliver(std::move(frame));  // valid even if a peer has left since
  } else if (failed_ || frame.kind == Frame::Kind::kHeartbeat) {
    return;
  } else if (frame.kind == Frame::Kind::kFailure) {
    fail(to_failure(frame));
  } else if (frame.kind == Frame::Kind::kContribution) {
    const int child = frame.rank;
    pending_[id].parts[child] = std::move(frame);
    combine_if_complete(id);
  } else if (place_.parent) {
    transport_.send(*place_.parent, frame);
  } else if (frame.kind == Frame::Kind::kOverdue) {
    fail(stalls_.blame(frame, roster().timeouts.collective));
  } else if (const auto deadlock = stalls_.note(frame)) {
    fail(*deadlock);
  }
}

void Tree::combine_if_complete(OperationId id) {
  Pending& pending = pending_.at(id);
  if (!pending.own || pending.parts.size() < place_.children.size()) return;
  detail::Operation& own = *pending.own;
  for (const auto& [child, part] : pending.parts) {
    if (part.tag != std::string_view(own.tag).substr(0, kMaxTagBytes)) {
      fail(mismatch(rank_, own.tag, child, part.tag));
      return;
    }
    own.combine(own.payload, part.payload);
  }
  pending.parts.clear();
  Frame frame{Frame::Kind::kContribution, rank_, id, own.tag, std::move(own.payload)};
  if (place_.parent) {
    transport_.send(*place_.parent, frame);
  } else {
    frame.kind = Frame::Kind::kResult;
    deliver(std::move(frame));
  }
}

void Tree::deliver(Frame result) {
  for (const auto& [rank, link] : place_.children) transport_.send(link, result);
  const auto entry = pending_.extract(result.id);
  if (!entry || !entry.mapped().own) throw Error("it was sent a result that it had not asked for");
  entry.mapped().own->payload = std::move(result.payload);
  callbacks_.completed(*entry.mapped().own);
}

void Tree::tick() {
  for (auto& [link, peer] : peers_) {
    transport_.send(link, {.kind = Frame::Kind::kHeartbeat});
    peer.silent_ticks = transport_.take_heard(link) ? 0 : peer.silent_ticks + 1;
    // Its last word came up to one tick before the silent ones, and ticks run a little late.
    if (peer.silent_ticks != kTicksPerTimeout - 2) continue;
    fail({GroupFailure::Kind::kPeerLost,
          fmt::format("rank {} was lost: it is frozen or cut off, with no heartbeat for {} s",
                      peer.rank, roster().timeouts.heartbeat.count())});
    transport_.drop(link);
  }
}

void Tree::fail(const GroupFailure& failure) {
  if (std::exchange(failed_, true)) return;
  for (const auto& [link, peer] : peers_) transport_.send(link, to_frame(failure));
  callbacks_.failed(failure);
}

}  // namespace limber
