#pragma once

#include "limber/collective/internal/group_options.hpp"
#include "limber/runtime/internal/elastic_roster.hpp"
#include "state/held_state.hpp"

namespace limber {

/// What a member says of itself once its group has ended.
struct MemberReport {
  Standing standing;              ///< Empty if it holds no state.
  std::set<std::string> reaches;  ///< The members that answer it.
  int gpu = -1;
  bool newcomer = false;
  bool leaving = false;
  bool objects = false;  ///< The same members would fail in their set-up again.
};

/// What one member knows. Members are named by their ids.
struct MeetingView {
  std::string self;
  std::map<std::string, Reach> reach;
  std::map<std::string, MemberReport> reports;
  std::vector<Member> joiners;
  std::optional<int> ending;
  Seconds waited{0};
  Timeouts timeouts;
};

struct NextRoster {
  ElasticRoster roster;
  std::optional<int> ending;  ///< If its members only save, and exit with this.
};

/// What this member should try to make the next generation. Nothing while it should wait, for
/// others' reports or for another to do that. Several may try at once, and only one succeeds.
std::optional<NextRoster> propose_next_roster(const ElasticRoster& last, const MeetingView& view);

/// The first GPU of its node that no member holds, and that none before `self` will take.
int free_gpu_for(const ElasticRoster& roster, const Contact& self);

}  // namespace limber
