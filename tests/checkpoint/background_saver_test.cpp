#include "limber/checkpoint/internal/background_saver.hpp"

#include <atomic>

#include "fixtures.hpp"

namespace limber::test {
namespace {

std::shared_ptr<Snapshot> shared_at(int step) {
  return std::make_shared<Snapshot>(snapshot_at(step));
}

class Saver : public testing::Test {
 protected:
  BackgroundSaver open(FileSystem& files, Seconds timeout = kPatience) {
    return {CheckpointStore(job.path(), {.keep = 100}, {}, files), timeout, log.logger()};
  }

  /// Returns once the saver is writing step 1, which lasts until `may_go_on`.
  void block(BackgroundSaver& saver) {
    saver.submit(shared_at(1));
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
    for (int step = 2; step <= 50; ++step) saver.submit(shared_at(step));
    EXPECT_TRUE(saver.busy());
    may_go_on = true;
  }
  EXPECT_EQ(steps_in(job.path()), (Steps{50, 1}));
}

TEST_F(Saver, AnAwaitedSaveReplacesTheWaitingOneAndHasADeadline) {
  BackgroundSaver saver = open(slow_disk, Seconds(0.05));
  block(saver);
  saver.submit(shared_at(2));
  EXPECT_THAT([&] { saver.save(shared_at(3)); },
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

TEST_F(Saver, OutlivesAFailureAndLetsItsSnapshotGo) {
  std::atomic<bool> full = true;
  HookedFileSystem files(FileSystem::real(), [&](std::string_view operation) {
    if (full && operation == "write") throw Error("No space left on device");
  });
  BackgroundSaver saver = open(files);
  const auto snapshot = shared_at(1);
  saver.submit(snapshot);
  saver.flush();
  EXPECT_THAT(log.text(), HasSubstr("step 1 was not saved: No space left"));
  EXPECT_EQ(snapshot.use_count(), 1);

  EXPECT_THAT([&] { saver.save(shared_at(2)); }, ThrowsMessage<Error>(HasSubstr("No space")));
  full = false;
  saver.save(shared_at(3));
  EXPECT_EQ(steps_in(job.path()), Steps{3});
}

TEST_F(Saver, StreamsStatesLargerThanItsPipe) {
  const std::string part(5 << 20, 'w');
  BackgroundSaver saver = open(FileSystem::real());
  saver.save(shared_at(1), [&](const BackgroundSaver::Emit& emit) {
    emit("empty", "");
    for (const std::string& bytes : {part, std::string("-"), part}) emit("large", bytes);
  });
  Snapshot wanted = snapshot_at(1);
  wanted.states.insert({{"empty", ""}, {"large", part + "-" + part}});
  EXPECT_TRUE(CheckpointStore(job.path(), {}, {}).load_newest() == wanted);
}

TEST_F(Saver, PublishesNoStreamThatEndedEarly) {
  const std::string large(20 << 20, 'w');
  BackgroundSaver saver = open(slow_disk, Seconds(0.05));
  EXPECT_THAT([&] { saver.save(shared_at(1), [&](const auto& emit) { emit("large", large); }); },
              ThrowsMessage<Error>(HasSubstr("timeout.save")));
  may_go_on = true;
  const auto throwing = [](const auto& emit) {
    emit("half", "of it");
    throw Error("the model failed");
  };
  EXPECT_THAT([&] { saver.save(shared_at(2), throwing); },
              ThrowsMessage<Error>(HasSubstr("the model failed")));
  ASSERT_TRUE(eventually([&] { return !saver.busy(); }));
  EXPECT_EQ(steps_in(job.path()), Steps{});
}

}  // namespace
}  // namespace limber::test
