#include "limber/checkpoint/internal/job_directory.hpp"

#include "fixtures.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

class JobDirectories : public testing::Test {
 protected:
  Scratch scratch;
  Path job = fs::canonical(scratch.path()) / "job";
  Path moved = fs::canonical(scratch.path()) / "moved";
  Path saved = CheckpointStore(job, {}, {}).save(snapshot_at(1));
};

TEST_F(JobDirectories, ASaveFollowsAMoveInTheMiddleOfIt) {
  HookedFileSystem files(FileSystem::real(), [&](std::string_view operation) {
    if (operation == "write" && !exists(moved)) fs::rename(job, moved);
  });
  CheckpointStore(job, {}, {}, files).save(snapshot_at(2));
  EXPECT_EQ(steps_in(moved), (Steps{2, 1}));
  EXPECT_FALSE(exists(job));
}

TEST_F(JobDirectories, OneThatIsGoneIsNotCreatedAgain) {
  CheckpointStore store(job, {}, {});
  fs::remove_all(job);
  EXPECT_THAT([&] { store.save(snapshot_at(2)); },
              ThrowsMessage<Error>(HasSubstr(job.string() + " was deleted or moved")));
  EXPECT_FALSE(exists(job));
}

TEST_F(JobDirectories, ALinkLeftBehindKeepsOneInPlace) {
  const JobDirectory directory(job);
  fs::rename(job, moved);
  EXPECT_EQ(directory.locate(), moved);
  fs::create_directory_symlink(moved, job);
  EXPECT_TRUE(directory.in_place());
}

TEST_F(JobDirectories, CheckpointsAreNotTakenForOne) {
  fs::create_directory_symlink(saved, scratch / "link");
  fs::copy(saved, scratch / "best");
  fs::copy(job / "checkpoints", scratch / "backup", fs::copy_options::recursive);
  const std::string give_the_job = "give the job directory, " + job.string() + ",";
  const std::map<Path, std::string> advice = {{job / "checkpoints", give_the_job},
                                              {job / "checkpoints/", give_the_job},
                                              {job / "checkpoints/new/job", give_the_job},
                                              {saved, give_the_job},
                                              {scratch / "link", give_the_job},
                                              {scratch / "best", "is one checkpoint"},
                                              {scratch / "backup", "is a folder of checkpoints"}};
  for (const auto& entry : advice) {
    EXPECT_THAT([&] { require_outside_checkpoints("--dir", entry.first); },
                ThrowsMessage<UsageError>(HasSubstr(entry.second)))
        << entry.first;
  }
}

TEST_F(JobDirectories, MayLieInAnyOtherFolderNamedCheckpoints) {
  CheckpointStore(scratch / "checkpoints/a", {}, {}).save(snapshot_at(1));
  for (const Path& path : {job, job / "checkpoints/..", scratch / "checkpoints",
                           scratch / "checkpoints/a", scratch / "checkpoints/b"}) {
    EXPECT_NO_THROW(require_outside_checkpoints("--dir", path)) << path;
  }
}

}  // namespace
}  // namespace limber::test
