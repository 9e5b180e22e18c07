// Storage that fails to answer says nothing about a checkpoint.

#include "fixtures.hpp"
#include "limber/base/internal/check.hpp"

namespace limber::test {
namespace {

class ReadErrors : public testing::Test {
 protected:
  CheckpointStore open(StoreOptions options = {}, FileSystem& files = FileSystem::real()) {
    return {job.path(), options, log.logger(), files};
  }

  /// A disk on which `operation` always fails inside `folder`.
  static HookedFileSystem failing(std::string_view operation, const Path& folder, int code) {
    return {FileSystem::real(), [](auto) {},
            [=](std::string_view name, const Path& path) {
              if (name == operation && path.parent_path() == folder) throw_system_error(name, code);
            }};
  }

  Scratch job;
  LogCapture log;
};

TEST_F(ReadErrors, ThatPassChangeNothingWhereverTheyStrike) {
  std::set<std::string> struck;
  for (const int code : {EIO, ESTALE}) {
    for (int moment = 0, operations = 0; moment <= operations; ++moment) {
      operations = 0;
      std::filesystem::remove_all(job / "checkpoints");
      for (const int step : {1, 2, 3, 4}) open({.keep = 4}).save(snapshot_at(step));
      HookedFileSystem files(
          FileSystem::real(), [](auto) {},
          [&](std::string_view operation, const Path&) {
            if (operations++ != moment) return;
            struck.emplace(operation);
            throw_system_error(operation, code);
          });
      CheckpointStore store = open({}, files);
      EXPECT_EQ(store.load_newest(), snapshot_at(4));
      store.save(snapshot_at(5));
      EXPECT_EQ(steps_in(job.path()), (Steps{5, 4, 3})) << "at operation " << moment;
    }
  }
  EXPECT_THAT(struck, testing::ElementsAre("exists", "list", "open", "read"));
  EXPECT_EQ(log.text(), "");
}

TEST_F(ReadErrors, ThatLastRefuseTheStartInsteadOfFallingBack) {
  open().save(snapshot_at(1));
  const Path newest = open().save(snapshot_at(2));
  for (const auto& [operation, code] : {std::pair{"open", ESTALE}, {"read", EIO}}) {
    HookedFileSystem files = failing(operation, newest, code);
    EXPECT_THAT([&] { open({}, files).load_newest(); },
                ThrowsMessage<Error>(HasSubstr(newest.string() + " is unreadable")));
  }
  HookedFileSystem unlistable = failing("list", job.path(), EIO);
  EXPECT_THAT([&] { open({}, unlistable).load_newest(); },
              ThrowsMessage<Error>(HasSubstr("Input/output error")));
  EXPECT_EQ(open().load_newest(), snapshot_at(2));
}

TEST_F(ReadErrors, ThatLastKeepTheCheckpointFromBeingPruned) {
  open().save(snapshot_at(1));
  HookedFileSystem files = failing("read", open().save(snapshot_at(2)), EIO);
  open({.keep = 1}, files).save(snapshot_at(3));
  EXPECT_EQ(steps_in(job.path()), (Steps{3, 2}));
  EXPECT_THAT(log.text(), HasSubstr("is unreadable, so it is not pruned"));
}

TEST_F(ReadErrors, DoNotMakeAFallBackGoFurther) {
  open().save(snapshot_at(1));
  HookedFileSystem files = failing("open", open().save(snapshot_at(2)), EIO);
  open().save(snapshot_at(3));
  EXPECT_EQ(open({}, files).fall_back(3), 2);
}

}  // namespace
}  // namespace limber::test
