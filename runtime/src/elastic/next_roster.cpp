#include "elastic/next_roster.hpp"

#include <algorithm>

namespace limber {
namespace {

using Ids = std::vector<std::string>;

class Proposal {
 public:
  Proposal(const ElasticRoster& last, const MeetingView& view) : last_(last), view_(view) {
    for (const auto& [id, report] : view.reports) {
      if (view.reach.at(id) != Reach::kGone) present_.push_back(id);
    }
    // The best connected first, so that one bad member does not keep several good ones out.
    std::map<std::string, std::pair<std::ptrdiff_t, int>> order;
    for (const std::string& id : present_) {
      order[id] = {-std::ranges::count_if(present_, [&](auto& to) { return linked(id, to); }),
                   *last.rank_of(id)};
    }
    std::ranges::sort(present_, {}, [&](const std::string& id) { return order.at(id); });
    own_set_ = connected_set(view.self);
  }

  [[nodiscard]] std::optional<NextRoster> make() const {
    const bool patient = view_.waited < view_.timeouts.heartbeat;
    if (patient && (unreported(Reach::kAnswers) > 0 || largest_rival() > own_set_.size())) {
      return std::nullopt;
    }
    NextRoster next = go_on();
    if (const std::optional<int> code = reason_to_end(next.roster)) next = end_with(*code);
    // One who is only slow is left out, and joins later, unless the job needs it.
    const bool needy = next.roster.state.empty() || (next.ending && !view_.ending);
    if (needy && unreported(Reach::kAnswers) > 0 && view_.waited < view_.timeouts.collective) {
      return std::nullopt;
    }
    // The one who succeeds holds the lease, as rank 0 must.
    if (!next.ending && next.roster.rank_of(view_.self) != 0) return std::nullopt;
    return next;
  }

 private:
  [[nodiscard]] const MemberReport& report(const std::string& id) const {
    return view_.reports.at(id);
  }

  [[nodiscard]] bool linked(const std::string& one, const std::string& other) const {
    return report(one).reaches.contains(other) && report(other).reaches.contains(one);
  }

  [[nodiscard]] std::set<std::string> connected_set(const std::string& first) const {
    std::set<std::string> set{first};
    for (const std::string& id : present_) {
      if (std::ranges::all_of(set, [&](const auto& in) { return linked(id, in); })) set.insert(id);
    }
    return set;
  }

  [[nodiscard]] std::size_t count(Reach reach) const {
    return std::ranges::count(view_.reach, reach, &std::pair<const std::string, Reach>::second);
  }

  [[nodiscard]] std::size_t unreported(Reach reach) const {
    return std::ranges::count_if(view_.reach, [&](const auto& member) {
      return member.second == reach && !view_.reports.contains(member.first);
    });
  }

  // Those who are silent and have not reported may all reach each other.
  [[nodiscard]] std::size_t largest_rival() const {
    std::size_t largest = unreported(Reach::kSilent) > 0 ? count(Reach::kSilent) : 0;
    for (const std::string& id : present_) {
      if (!own_set_.contains(id)) largest = std::max(largest, connected_set(id).size());
    }
    return largest;
  }

  [[nodiscard]] bool any(bool MemberReport::* claim) const {
    return std::ranges::any_of(own_set_, [&](const auto& id) { return report(id).*claim; });
  }

  template <class Filter>
  [[nodiscard]] ElasticRoster roster_of(const Filter& wanted) const {
    ElasticRoster roster = last_;
    roster.refused.clear();
    std::erase_if(roster.members, [&](const Member& member) {
      return !own_set_.contains(member.contact.id) || !wanted(report(member.contact.id));
    });
    Standing furthest;
    for (const Member& member : roster.members) {
      const Standing& standing = report(member.contact.id).standing;
      if (standing.order > furthest.order) furthest = standing;
    }
    roster.state = furthest.name;
    for (Member& member : roster.members) {
      const MemberReport& own = report(member.contact.id);
      member.gpu = own.gpu;
      member.newcomer = own.newcomer;
      member.holds_state = !roster.state.empty() && own.standing.name == roster.state;
    }
    return roster;
  }

  [[nodiscard]] NextRoster go_on() const {
    const bool refusing = any(&MemberReport::objects);
    const auto welcome = [&](const MemberReport& one) { return !refusing || !one.newcomer; };
    std::vector<std::int64_t> kept;
    for (const std::string& id : own_set_) {
      const MemberReport& one = report(id);
      if (welcome(one) && !one.leaving) kept = std::max(kept, one.standing.order);
    }
    // One who is ahead of all who stay leaves at the next step instead.
    ElasticRoster roster = roster_of([&](const MemberReport& one) {
      return welcome(one) && (!one.leaving || one.standing.order > kept);
    });
    for (const std::string& id : own_set_) {
      if (!welcome(report(id))) roster.refused.insert(id);
    }
    for (const Member& joiner : view_.joiners) {
      const bool room = std::ssize(roster.members) < roster.max_replicas;
      if (room && !last_.rank_of(joiner.contact.id)) roster.members.push_back(joiner);
    }
    return {roster};
  }

  [[nodiscard]] std::optional<int> reason_to_end(const ElasticRoster& next) const {
    if (view_.ending) {
      return view_.ending == exit_code::kStopped ? exit_code::kStopped : exit_code::kRestart;
    }
    if (any(&MemberReport::objects) && std::ranges::none_of(last_.members, &Member::newcomer)) {
      return exit_code::kRestart;
    }
    const auto leaving = [&](const std::string& id) {
      return own_set_.contains(id) && report(id).leaving;
    };
    if (std::ranges::all_of(own_set_, leaving)) return exit_code::kStopped;
    const auto staying = std::ranges::count_if(
        next.members, [&](const Member& member) { return !leaving(member.contact.id); });
    if (staying >= next.min_replicas) return std::nullopt;
    return own_set_.size() == last_.members.size() && any(&MemberReport::leaving)
               ? exit_code::kStopped
               : exit_code::kRestart;
  }

  [[nodiscard]] NextRoster end_with(int code) const {
    return {roster_of([](const MemberReport& /*any*/) { return true; }), code};
  }

  const ElasticRoster& last_;
  const MeetingView& view_;
  Ids present_;
  std::set<std::string> own_set_;  // in which each reaches every other
};

}  // namespace

std::optional<int> ElasticRoster::rank_of(const std::string& id) const {
  const auto found =
      std::ranges::find_if(members, [&](const Member& member) { return member.contact.id == id; });
  return found == members.end() ? std::nullopt
                                : std::optional(static_cast<int>(found - members.begin()));
}

std::optional<NextRoster> propose_next_roster(const ElasticRoster& last, const MeetingView& view) {
  if (!view.reports.contains(view.self)) return std::nullopt;
  return Proposal(last, view).make();
}

int free_gpu_for(const ElasticRoster& roster, const Contact& self) {
  std::set<int> taken;
  for (const Member& member : roster.members) {
    if (member.contact.node == self.node) taken.insert(member.gpu);
  }
  int next = -1;
  for (const Member& member : roster.members) {
    if (member.contact.node != self.node || member.gpu >= 0) continue;
    while (taken.contains(++next)) {
    }
    if (member.contact.id == self.id) break;
  }
  return next;
}

}  // namespace limber
