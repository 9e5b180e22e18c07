#include "roster_watch.hpp"

#include <algorithm>

#include "limber/checkpoint/internal/lease.hpp"

namespace limber::cli {

void RosterWatch::refresh(bool urgent) {
  if (!took_part_ && !urgent && Clock::now() < next_look_) return;
  next_look_ = deadline_after(Seconds(1));
  try {
    ElasticStatus status = read_elastic_status(directory_);
    took_part_ = took_part_ ||
                 (status.roster &&
                  std::ranges::count(status.roster->members, launch_id_, &Member::launch_id) > 0);
    if (took_part_) status_ = std::move(status);
  } catch (const Error&) {
    return;  // Trouble with the disk must not end a running job.
  }
}

std::optional<int> RosterWatch::place_of(int launch_rank) const {
  if (!status_.roster) return std::nullopt;
  for (const Member& member : status_.roster->members) {
    if (member.launch_id == launch_id_ && member.launch_rank == launch_rank) {
      return status_.roster->rank_of(member.contact.id);
    }
  }
  return std::nullopt;
}

bool RosterWatch::led() const {
  try {
    return Lease::held_generation(directory_).has_value();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace limber::cli
