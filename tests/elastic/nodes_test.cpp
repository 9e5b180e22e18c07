// Changes across hosts, and partitions.

#include "fixture.hpp"

namespace limber::test {
namespace {

class ElasticNodes : public Elastic {
 protected:
  void SetUp() override {
    LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
    hosts.emplace(3);
    before_run = [this] { hosts->enter(placement.at(launch_rank())); };
  }

  std::vector<int> placement;  // each process's host
  std::optional<Hosts> hosts;
};

TEST_F(ElasticNodes, ListenOutwardOnlyOnceAnotherNodeWantsToJoin) {
  placement = {0, 0, 1, 2};
  launch(2, 1, 4);
  ASSERT_TRUE(trains_on({0, 1}));
  const std::string listening = must_run(hosts->on(0) + Arguments{"ss", "-Hltn"});
  EXPECT_EQ(count_of(listening, "127.0.0.1:"), count_of(listening, "\n")) << listening;
  join();
  ASSERT_TRUE(trains_on({0, 1, 2}));
  join();
  ASSERT_TRUE(trains_on({0, 1, 2, 3}));
  process(0).signal(SIGKILL);
  process(2).signal(SIGTERM);
  EXPECT_EQ(process(2).wait(), exit_code::kStopped);
  expect_to_finish_on({1, 3});
}

TEST_F(ElasticNodes, MeetInTheDirectoryOnceTheCoordinatorIsGone) {
  placement = {0, 1, 2, 0};
  settings = {{"LIMBER_COORDINATOR", "10.0.0.1:29400"}, {"LIMBER_TOKEN", "secret"}};
  once_at(Place::kBackward, 0, 5, die);
  launch(3, 2, 3);
  ASSERT_TRUE(trains_on({1, 2}));
  join();
  expect_to_finish_on({1, 2, 3});
}

TEST_F(ElasticNodes, LeaveTheJobToTheLargerSideOfAPartitionEvenWithoutRank0) {
  placement = {0, 1, 2};
  settings = {{"LIMBER_TIMEOUT_HEARTBEAT", "2"}};
  launch(3, 1, 3);
  ASSERT_TRUE(trains_on({0, 1, 2}));
  hosts->unplug(0);
  ASSERT_TRUE(trains_on({1, 2}));
  process(0).await_output("has gone on without this process");
  EXPECT_THAT(process(0).err(), Not(HasSubstr("going on after")));
  hosts->plug_in(0);
  expect_to_finish_on({1, 2, 0});
}

TEST_F(ElasticNodes, DropOneOfTwoThatCannotReachEachOther) {
  options.samples = 16000;  // a smaller gradient goes through rank 0 alone
  options.loader.batch_size = 1000;
  placement = {0, 1, 2};
  settings = {{"LIMBER_TIMEOUT_HEARTBEAT", "2"}};
  launch(3, 1, 3);
  ASSERT_TRUE(trains_on({0, 1, 2}));
  hosts->drop_packets(1, 2);
  expect_to_finish_on({0, 1});
  EXPECT_EQ(process(2).wait(), 0);
}

}  // namespace
}  // namespace limber::test
