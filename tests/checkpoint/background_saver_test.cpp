#include "limber/checkpoint/internal/background_saver.hpp"

#include <atomic>

#include "fixtures.hpp"

namespace limber::test {
namespace {

class Saver : public testing::Test {
 protected:
  BackgroundSaver open(FileSystem& files, Seconds timeout = kPatience) {
    return {CheckpointStore(job.path(), {.keep = 100}, {}, files), timeout, log.logger()};
  }

  /// Returns once the saver is writing step 1, which lasts until `may_go_on`.
  void block(BackgroundSaver& saver) {
    saver.submit(snapshot_at(1));
    ASSERT_TRUE(eventually([&] { return writing.load(); }));
  }

  Scratch job;
  LogCapture log;
  std::atomic<bool> writing = false;
  std::atomic<bool> may_go_on = false;
  HookedFileSystem slow_disk{FileSystem::real(), [this](std::string_view operation) {
                               if (operation != "write") return;
                               writing = true;
                               EXPECT_TRUE(eventually([&] { return may_go_on.load(); }));
                             }};
};

TEST_F(Saver, SkipsToTheNewestWhileTheDiskIsSlow) {
  {
    BackgroundSaver saver = open(slow_disk);
    EXPECT_FALSE(saver.busy());
    block(saver);
    for (int step = 2; step <= 50; ++step) saver.submit(snapshot_at(step));
    EXPECT_TRUE(saver.busy());
    EXPECT_EQ(saver.recycle(), snapshot_at(49));
    may_go_on = true;
  }
  EXPECT_EQ(steps_in(job.path()), (Steps{50, 1}));
}

TEST_F(Saver, AnAwaitedSaveReplacesTheWaitingOneAndHasADeadline) {
  BackgroundSaver saver = open(slow_disk, Seconds(0.05));
  block(saver);
  saver.submit(snapshot_at(2));
  EXPECT_THAT([&] { saver.save(snapshot_at(3)); },
              ThrowsMessage<Error>(HasSubstr("step 1 within 0.05 s (timeout.save)")));
  may_go_on = true;
  ASSERT_TRUE(eventually([&] { return !saver.busy(); }));
  EXPECT_EQ(steps_in(job.path()), (Steps{3, 1}));
}

TEST_F(Saver, ReportsAStuckWriteOnce) {
  BackgroundSaver saver = open(slow_disk);
  block(saver);
  saver.report_if_stuck(Clock::now());
  EXPECT_EQ(log.text(), "");
  saver.report_if_stuck(deadline_after(kPatience));
  const std::string once = log.text();
  EXPECT_THAT(once, HasSubstr("has not taken the checkpoint of step 1"));
  saver.report_if_stuck(deadline_after(2 * kPatience));
  EXPECT_EQ(log.text(), once);
  may_go_on = true;
}

TEST_F(Saver, OutlivesAFailureAndReusesItsMemory) {
  std::atomic<bool> full = true;
  HookedFileSystem files(FileSystem::real(), [&](std::string_view operation) {
    if (full && operation == "write") throw Error("No space left on device");
  });
  BackgroundSaver saver = open(files);
  saver.keep_spare({.step = 1, .states = {{"model", std::string(1000, 'w')}}});
  Snapshot snapshot = saver.recycle();
  const void* const buffer = snapshot.states.at("model").data();
  saver.submit(std::move(snapshot));
  ASSERT_TRUE(eventually([&] { return !saver.busy(); }));
  EXPECT_THAT(log.text(), HasSubstr("step 1 was not saved: No space left"));
  snapshot = saver.recycle();
  EXPECT_EQ(static_cast<const void*>(snapshot.states.at("model").data()), buffer);
  EXPECT_EQ(saver.recycle(), Snapshot());

  EXPECT_THAT([&] { saver.save(snapshot_at(2)); }, ThrowsMessage<Error>(HasSubstr("No space")));
  full = false;
  saver.save(snapshot_at(3));
  EXPECT_EQ(steps_in(job.path()), Steps{3});
}

}  // namespace
}  // namespace limber::test
