#include "limber/collective/internal/control_plane.hpp"

#include <algorithm>

#include "limber/base/internal/check.hpp"
#include "tree.hpp"

namespace limber {
namespace {

// Short enough to make a deadlock feel immediate, long enough that ordinary waits send nothing.
constexpr Seconds kReportAfter{1};
constexpr std::size_t kBroadcastPiece = std::size_t{1} << 20;

void append(std::string& total, std::string_view part) {
  total.append(part);
}

struct GatheredPart {
  std::int32_t rank;
  std::uint32_t bytes;
};
constexpr std::uint32_t kFollowsAlone = -1;

}  // namespace

ControlPlane::ControlPlane(const GroupOptions& options, Logger log)
    : log_(std::move(log)), rank_(options.rank) {
  require(options.size >= 1, "replicas", options.size, "be at least 1");
  require(options.rank >= 0 && options.rank < options.size, "rank", options.rank,
          fmt::format("be from 0 to {}, below the number of replicas", options.size - 1));
  if (options.size == 1) {
    roster_ = {.generation = options.generation, .leaders = {0}, .timeouts = options.timeouts};
  } else {
    tree_ = std::make_unique<Tree>(
        options, log_,
        Tree::Callbacks{.completed = [this](detail::Operation& done) { complete(done); },
                        .failed = [this](const GroupFailure& why) { record_failure(why); }});
    roster_ = tree_->roster();
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (roster_.leaders[rank] == roster_.leaders[rank_]) neighbours_.push_back(rank);
    if (rank > 0 && roster_.leaders[rank] == rank) ++num_nodes_;
  }
}

ControlPlane::~ControlPlane() {
  expect_departures();
}

std::shared_ptr<const detail::Operation> ControlPlane::start(Lane lane, std::string tag,
                                                             std::string payload,
                                                             detail::Combine combine) {
  require(payload.size() <= kMaxPayloadBytes, "the size of a collective's value", payload.size(),
          "be at most 8 MiB");
  auto operation = std::make_shared<detail::Operation>();
  operation->id = enter(lane);
  operation->tag = std::move(tag);
  operation->payload = std::move(payload);
  operation->combine = std::move(combine);
  operation->started = Clock::now();
  if (tree_) {
    tree_->submit(operation);
  } else {
    complete(*operation);
  }
  return operation;
}

const std::string& ControlPlane::wait(const detail::Operation& operation) {
  if (operation.done) return operation.payload;
  const Clock::time_point began = Clock::now();
  WaitWatch watch(*this, operation.id, operation.tag);
  while (!operation.done) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, WaitWatch::kInterval, [&] { return operation.done || failed_; });
    lock.unlock();
    if (failed_ && !operation.done) raise();
    if (!operation.done) watch.note_still_waiting();
  }
  waited_ += (Clock::now() - began).count();
  return operation.payload;
}

// All payloads travel in one frame, so one that is larger than its share of that follows alone.
std::vector<std::string> ControlPlane::allgather(const std::string& tag, std::string_view payload) {
  const bool fits = sizeof(GatheredPart) + payload.size() <= kMaxPayloadBytes / size();
  std::string own = detail::to_bytes(
      GatheredPart{rank_, fits ? static_cast<std::uint32_t>(payload.size()) : kFollowsAlone});
  if (fits) own.append(payload);
  const auto operation = start(Lane::kCalls, tag, std::move(own), append);
  std::vector<std::string> payloads(size());
  for (std::string_view rest = wait(*operation); !rest.empty();) {
    const auto part = detail::from_bytes<GatheredPart>(rest);
    rest.remove_prefix(sizeof(part));
    if (part.bytes == kFollowsAlone) {
      payloads.at(part.rank) =
          broadcast(tag, std::string(part.rank == rank_ ? payload : ""), part.rank);
    } else {
      payloads.at(part.rank) = rest.substr(0, part.bytes);
      rest = rest.substr(part.bytes);
    }
  }
  return payloads;
}

std::string ControlPlane::broadcast(const std::string& tag, std::string payload, int root) {
  if (size() == 1) return payload;
  if (rank_ != root) payload.clear();
  // In pieces; a short one is the last.
  for (std::size_t offset = 0;; offset += kBroadcastPiece) {
    const auto operation =
        start(Lane::kCalls, tag, payload.substr(offset, kBroadcastPiece), append);
    const std::string& piece = wait(*operation);
    if (rank_ != root) payload.append(piece);
    if (piece.size() < kBroadcastPiece) return payload;
  }
}

void ControlPlane::barrier(std::string tag) {
  wait(*start(Lane::kCalls, std::move(tag), "", append));
}

void ControlPlane::fail(const GroupFailure& failure) {
  if (tree_) tree_->submit(to_frame(failure));
  record_failure(failure);
}

void ControlPlane::raise() {
  if (failure_handler_) failure_handler_(*failure_);
  throw GroupFailure(*failure_);
}

std::shared_ptr<void> ControlPlane::wake_on_failure(std::function<void()> wake) {
  const std::scoped_lock lock(mutex_);
  return {nullptr, [this, entry = wakers_.insert(wakers_.end(), std::move(wake))](void*) {
            const std::scoped_lock again(mutex_);
            wakers_.erase(entry);
          }};
}

void ControlPlane::record_failure(const GroupFailure& failure) {
  {
    const std::scoped_lock lock(mutex_);
    if (failure_) return;
    failure_ = failure;
    failed_ = true;
    for (const auto& wake : wakers_) wake();
  }
  changed_.notify_all();
  // Said at once, since the training thread may be deep in a long step.
  if (!departing_) log_.warn("{}", failure.what());
}

void ControlPlane::complete(detail::Operation& operation) {
  {
    const std::scoped_lock lock(mutex_);
    operation.finished = Clock::now();
    operation.done = true;
  }
  changed_.notify_all();
}

void WaitWatch::note_still_waiting() {
  // Time spent suspended does not count against the peers.
  const auto now = Clock::now();
  waited_ += std::min<Seconds>(now - last_check_.value_or(now - kInterval), Seconds(1));
  last_check_ = now;

  const Timeouts& timeouts = plane_.roster().timeouts;
  const auto tell_rank_0 = [this](Frame::Kind kind) {
    plane_.tree_->submit(
        Frame{kind, plane_.rank(), id_, std::string(tag_), detail::to_bytes(plane_.entered_)});
  };
  if (waited_ > std::min(kReportAfter, timeouts.collective / 4) &&
      !std::exchange(reported_, true)) {
    tell_rank_0(Frame::Kind::kWaiting);
  }
  if (waited_ > timeouts.collective && !std::exchange(overdue_, true)) {
    tell_rank_0(Frame::Kind::kOverdue);
  }
}

}  // namespace limber
