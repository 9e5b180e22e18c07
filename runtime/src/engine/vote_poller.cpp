#include "engine/vote_poller.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace limber {
namespace {

// Votes are spaced by this plus their own latency, so that one has arrived when it is read.
constexpr double kSpacingSeconds = 0.008;
constexpr double kMaxStride = 4096;

struct Header {
  Vote::Fields fields;
  std::size_t reason_bytes = 0;
  std::size_t shares = 0;
  std::size_t times = 0;
  std::size_t scalar_bytes = 0;
};

std::string encode(const Vote& vote) {
  const std::string scalars = encode_batch_sums(vote.scalars);
  const Header header{vote.fields, vote.finish_reason.size(), vote.shares.size(), vote.times.size(),
                      scalars.size()};
  return detail::to_bytes(header) + vote.finish_reason + detail::to_bytes(vote.shares) +
         detail::to_bytes(vote.times) + scalars + vote.profile;
}

Vote decode(std::string_view bytes) {
  const auto take = [&bytes](std::size_t count) {
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  };
  const auto header = detail::from_bytes<Header>(take(sizeof(Header)));
  Vote vote{header.fields, std::string(take(header.reason_bytes))};
  vote.shares = detail::from_bytes<Shares>(take(header.shares * sizeof(Share)));
  vote.times =
      detail::from_bytes<std::vector<ReplicaTime>>(take(header.times * sizeof(ReplicaTime)));
  vote.scalars = decode_batch_sums(take(header.scalar_bytes));
  vote.profile = bytes;
  return vote;
}

// Only rank 0 fills the other fields, and its vote is the one that the others are combined into.
void combine(std::string& total_bytes, std::string_view part_bytes) {
  Vote total = decode(total_bytes);
  const Vote part = decode(part_bytes);
  Vote::Fields& fields = total.fields;
  fields.checkpoint_step = std::max(fields.checkpoint_step, part.fields.checkpoint_step);
  fields.step_seconds = std::max(fields.step_seconds, part.fields.step_seconds);
  fields.latency_seconds = std::max(fields.latency_seconds, part.fields.latency_seconds);
  fields.stop |= part.fields.stop;
  fields.signalled += part.fields.signalled;
  fields.in_loop |= part.fields.in_loop;
  if (total.finish_reason.empty()) total.finish_reason = part.finish_reason;
  total.times.insert(total.times.end(), part.times.begin(), part.times.end());
  add_batch_sums(total.scalars, part.scalars);
  total_bytes = encode(total);
}

}  // namespace

void VotePoller::poll_in_step(std::int64_t step, bool hurry) {
  if (plane_.size() == 1) {
    settle();
    return;
  }
  if (hurry || !in_step_) {
    settle();
  } else if (step - started_step_ >= stride_) {
    step_seconds_ = seconds_since(pending_->started) / static_cast<double>(step - started_step_);
    const auto operation = pending_;
    const Vote::Fields agreed = read().fields;
    latency_seconds_ = seconds_between(operation->started, operation->finished);
    const double spacing = kSpacingSeconds + agreed.latency_seconds;
    const double steps = agreed.step_seconds > 0 ? spacing / agreed.step_seconds : 1;
    stride_ = std::llround(std::clamp(steps, 1.0, kMaxStride));
  } else {
    return;
  }
  start(true);
  in_step_ = true;
  started_step_ = step;
}

void VotePoller::poll_freely() {
  in_step_ = false;
  if (plane_.size() == 1) {
    settle();
    return;
  }
  if (pending_ && !pending_->done) return;
  if (pending_) read();
  start(true);
}

void VotePoller::settle() {
  if (plane_.size() == 1) {
    voter_.obey(voter_.cast());
    return;
  }
  in_step_ = false;
  do {
    if (!pending_) start(false);
  } while (read().fields.in_loop != 0);
}

void VotePoller::start(bool in_loop) {
  Vote vote = voter_.cast();
  vote.fields.in_loop = in_loop ? 1 : 0;
  vote.fields.step_seconds = step_seconds_;
  vote.fields.latency_seconds = latency_seconds_;
  pending_ = plane_.start(Lane::kVotes, "the start or end of a loop", encode(vote), combine);
}

Vote VotePoller::read() {
  const auto operation = std::exchange(pending_, nullptr);
  Vote result = decode(plane_.wait(*operation));
  voter_.obey(result);
  return result;
}

}  // namespace limber
