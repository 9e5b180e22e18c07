// Who goes on, given what the members have said.

#include "elastic/next_roster.hpp"

#include <gmock/gmock.h>

#include <array>

namespace limber::test {
namespace {

// Members are letters. A side is a string of those that reach each other.
class Meeting : public testing::Test {
 protected:
  void gather(const std::string& members) {
    for (const char member : members) last.members.push_back({{std::string(1, member)}});
  }

  void report(const std::string& side) {
    for (const char member : side) {
      MemberReport& own = view.reports[{member}];
      own.standing = {{1}, "step 1"};
      for (const char other : side) own.reaches.insert({other});
    }
  }

  /// The members that `self` proposes, with the state's holders in capitals, or "wait".
  std::string proposal(char self) {
    view.self = {self};
    for (const Member& member : last.members) {
      const std::string& id = member.contact.id;
      const bool answers = view.reports.at(view.self).reaches.contains(id);
      view.reach[id] = gone.contains(id) ? Reach::kGone
                       : answers         ? Reach::kAnswers
                                         : Reach::kSilent;
    }
    const auto next = propose_next_roster(last, view);
    if (!next) return "wait";
    std::string text;
    for (const Member& member : next->roster.members) {
      text += static_cast<char>(member.contact.id[0] + (member.holds_state ? 'A' - 'a' : 0));
    }
    return next->ending ? text + " exit " + std::to_string(*next->ending) : text;
  }

  ElasticRoster last{.max_replicas = 5};
  MeetingView view;
  std::set<std::string> gone;
};

TEST_F(Meeting, TheLargerSideClaimsAtOnceAndTheSmallerOnlyIfNobodyHas) {
  gather("abcde");
  report("ab");
  EXPECT_EQ(proposal('a'), "wait");
  report("cde");
  EXPECT_EQ(proposal('a'), "wait");
  EXPECT_EQ(proposal('c'), "CDE");
  EXPECT_EQ(proposal('d'), "wait");
  view.waited = view.timeouts.heartbeat;
  EXPECT_EQ(proposal('a'), "AB");
}

TEST_F(Meeting, TheDeadAreNoRivals) {
  gather("abcde");
  report("e");
  gone = {"a", "b", "c", "d"};
  EXPECT_EQ(proposal('e'), "E");
}

TEST_F(Meeting, TheFurthestIsTheSourceEvenIfItWantsToLeave) {
  gather("abc");
  report("abc");
  view.reports["b"].leaving = view.reports["c"].leaving = true;
  view.reports["c"].standing = {{2}, "step 2"};
  EXPECT_EQ(proposal('a'), "aC");
}

TEST_F(Meeting, ASlowMemberIsAwaitedLongOnlyIfTheJobNeedsIt) {
  gather("abc");
  report("abc");
  view.reports.erase("c");
  EXPECT_EQ(proposal('a'), "wait");
  view.waited = view.timeouts.heartbeat;
  EXPECT_EQ(proposal('a'), "AB");
  last.min_replicas = 3;
  EXPECT_EQ(proposal('a'), "wait");
  view.waited = view.timeouts.collective;
  EXPECT_EQ(proposal('a'), "AB exit 75");
}

TEST_F(Meeting, JoinersMakeUpTheMinimumUpToTheMaximum) {
  gather("ab");
  report("a");
  gone = {"b"};
  last.min_replicas = last.max_replicas = 2;
  view.joiners = {{{"x"}}, {{"y"}}};
  EXPECT_EQ(proposal('a'), "Ax");
}

TEST_F(Meeting, JoinersTakeTheGpusOfTheirNodeThatNoMemberHolds) {
  gather("abcxyz");
  for (const int rank : {2, 5}) last.members[rank].contact.node = "other";
  last.members[0].gpu = 2;
  last.members[1].gpu = 0;
  last.members[2].gpu = 1;
  const auto gpu_of = [&](int rank) { return free_gpu_for(last, last.members[rank].contact); };
  EXPECT_THAT((std::array{gpu_of(3), gpu_of(4), gpu_of(5)}), testing::ElementsAre(1, 3, 0));
}

}  // namespace
}  // namespace limber::test
