// A disk that is full of the job's own files.

#include "fixtures.hpp"
#include "forge.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/checkpoint/internal/background_saver.hpp"
#include "limber/checkpoint/internal/disk_space.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

class FullDisk : public testing::Test {
 protected:
  CheckpointStore open(FileSystem& files) {
    return {job.path(), {.keep = 100, .generation = 1}, log.logger(), files};
  }

  Path save(std::int64_t step, std::int64_t last_finite_step = 0) {
    Snapshot snapshot = snapshot_at(step);
    snapshot.last_finite_step = last_finite_step;
    return open(FileSystem::real()).save(snapshot);
  }

  /// A disk on which `operation` fails while there are more than `room` files of states.
  HookedFileSystem disk_for(int room, std::string_view operation = "write", int code = ENOSPC) {
    return {FileSystem::real(), [=, this](std::string_view name) {
              if (name != operation) return;
              const auto is_states = [](const Path& path) {
                return path.filename() == "states.bin";
              };
              if (std::ranges::count_if(fs::recursive_directory_iterator(job.path()), is_states) >
                  room) {
                throw_system_error(name, code);
              }
            }};
  }

  void free_all(std::int64_t last_finite_step = 0, FileSystem& files = FileSystem::real()) {
    while (free_some_space(files, {job.path(), 0, last_finite_step}, {})) {
    }
  }

  /// Leaves the outline as it is.
  static void spoil(const Path& checkpoint) {
    write_file(checkpoint / "states.bin",
               std::string(fs::file_size(checkpoint / "states.bin"), 'x'));
  }

  Scratch job;
  LogCapture log;
};

TEST_F(FullDisk, LosesTheOldestCheckpointsAndNoMoreThanItMust) {
  for (const int step : {1, 2, 3, 4}) save(step);
  HookedFileSystem disk = disk_for(3);
  open(disk).save(snapshot_at(5));
  EXPECT_EQ(steps_in(job.path()), (Steps{5, 4, 3}));
  EXPECT_THAT(log.text(), HasSubstr("step-0000000002-000 was deleted to make room"));

  HookedFileSystem quota = disk_for(2, "sync", EDQUOT);
  open(quota).save(snapshot_at(6));
  EXPECT_EQ(steps_in(job.path()), (Steps{6, 5}));
}

TEST_F(FullDisk, KeepsTheNewestAndTheNewestSoundOneThoughTheSaveFails) {
  for (const int step : {1, 2, 3, 4}) save(step);
  Snapshot snapshot = snapshot_at(5);
  snapshot.last_finite_step = 3;
  HookedFileSystem disk = disk_for(2);
  EXPECT_THAT([&] { open(disk).save(snapshot); }, ThrowsMessage<Error>(HasSubstr("No space left")));
  EXPECT_EQ(steps_in(job.path()), (Steps{4, 2}));
}

TEST_F(FullDisk, KnowsTheSoundOneInALaterLaunch) {
  for (const int step : {1, 2, 3, 4}) save(step, std::min(step, 3));
  free_all();
  EXPECT_EQ(steps_in(job.path()), (Steps{4, 2}));
}

TEST_F(FullDisk, VerifiesEveryByteOfThoseThatRemain) {
  for (const int step : {1, 2, 3, 4, 5, 6}) {
    const Path saved = save(step);
    if (step % 3 == 0) spoil(saved);
  }
  free_all(4);
  EXPECT_EQ(steps_in(job.path()), (Steps{5, 2}));
  EXPECT_EQ(steps_in(job.path(), CheckpointHealth::kDamaged), Steps{});
}

TEST_F(FullDisk, DeletesNothingFromAJobThatCouldNotResume) {
  const std::array saved = {save(1), save(2), save(3)};
  HookedFileSystem unreadable(
      FileSystem::real(), [](auto) {},
      [&](auto, const Path& path) {
        if (path.parent_path() == saved.back()) throw_system_error("read", EIO);
      });
  free_all(0, unreadable);
  EXPECT_EQ(steps_in(job.path()), (Steps{3, 2, 1}));
  for (const Path& checkpoint : saved) spoil(checkpoint);
  free_all();
  EXPECT_EQ(steps_in(job.path(), CheckpointHealth::kDamaged), (Steps{3, 2, 1}));
}

TEST_F(FullDisk, SparesANewerFormat) {
  forge(save(1), "\"format\": 1", "\"format\": 7");
  for (const int step : {2, 3}) save(step);
  free_all();
  EXPECT_EQ(steps_in(job.path()), Steps{3});
  EXPECT_EQ(steps_in(job.path(), CheckpointHealth::kNewerFormat), Steps{1});
}

TEST_F(FullDisk, LosesWhatKilledSavesLeftBeforeAnyCheckpoint) {
  for (const int step : {1, 2}) save(step);
  for (const char* folder : {"lease/1/save-1", "lease/1/retired", "checkpoints/.trash-1"}) {
    fs::create_directory(job / folder);
    write_file(job / folder / "states.bin", "left over");
  }
  HookedFileSystem disk = disk_for(3);
  open(disk).save(snapshot_at(3));
  EXPECT_EQ(steps_in(job.path()), (Steps{3, 2, 1}));
}

TEST_F(FullDisk, SparesASaveThatIsUnderWay) {
  HookedFileSystem files(FileSystem::real(), [&](std::string_view operation) {
    if (operation == "write") free_all();
  });
  open(files).save(snapshot_at(1));
  EXPECT_EQ(steps_in(job.path()), Steps{1});
}

TEST_F(FullDisk, HasAStreamProducedAgain) {
  for (const int step : {1, 2, 3}) save(step);
  const std::string large(9 << 20, 'w');
  for (const std::string_view operation : {"write", "sync"}) {
    HookedFileSystem disk = disk_for(operation == "write" ? 3 : 2, operation);
    BackgroundSaver(open(disk), kPatience, {})
        .save(std::make_shared<Snapshot>(Snapshot{.step = 4}),
              [&](const auto& emit) { emit(std::string(operation), large); });
    EXPECT_TRUE(open(disk).load_newest() ==
                (Snapshot{.step = 4, .states = {{std::string(operation), large}}}));
  }
  EXPECT_EQ(steps_in(job.path()), (Steps{4, 4}));
}

}  // namespace
}  // namespace limber::test
