#include <gmock/gmock.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/file_lock.hpp"
#include "limber/base/internal/file_system.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/logger.hpp"
#include "support/scratch.hpp"

namespace limber::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Require, NamesTheFieldTheValueAndTheRule) {
  EXPECT_THAT([] { require(false, "batch_size", 0, "be at least 1"); },
              ThrowsMessage<UsageError>("batch_size is 0, but must be at least 1"));
}

TEST(Logger, DropsWhatIsBelowItsLevel) {
  std::vector<std::string> lines;
  const Logger logger([&](LogLevel, std::string_view line) { lines.emplace_back(line); },
                      LogLevel::kWarning);
  logger.info("step {}", 1);
  logger.warn("step {}", 2);
  Logger().error("step {}", 3);
  EXPECT_THAT(lines, ElementsAre("step 2"));
}

TEST(Files, ReplacesWholeAndLeavesNoDraft) {
  namespace fs = std::filesystem;
  const Scratch folder;
  replace_file(folder / "secret", "a longer first text");
  replace_file(folder / "secret", "second", {.owner_only = true});
  EXPECT_EQ(read_small_file(folder / "secret"), "second");
  EXPECT_EQ(fs::status(folder / "secret").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  fs::create_directory(folder / "taken");
  EXPECT_THROW(replace_file(folder / "taken", "text"), Error);
  EXPECT_THAT(FileSystem::real().list(folder.path()),
              testing::UnorderedElementsAre("secret", "taken"));
}

TEST(Files, ReadsUpToItsLimit) {
  const Scratch folder;
  EXPECT_EQ(read_small_file(folder / "file"), std::nullopt);
  replace_file(folder / "file", "12345");
  EXPECT_EQ(read_small_file(folder / "file", 5), "12345");
  EXPECT_THAT([&] { read_small_file(folder / "file", 4); },
              ThrowsMessage<Error>(HasSubstr("limit of 4 bytes")));
}

TEST(RealFileSystem, NeverOverwritesAFileOrReadsPastItsEnd) {
  const Scratch folder;
  FileSystem& files = FileSystem::real();
  const auto file = files.create(folder / "file");
  file->append("abc");
  file->sync_and_close();
  EXPECT_THAT([&] { files.create(folder / "file"); }, ThrowsMessage<Error>(HasSubstr("exists")));
  std::string buffer(4, '\0');
  EXPECT_THAT([&] { files.open(folder / "file")->read(buffer); },
              ThrowsMessage<Error>(HasSubstr("file ends early")));
}

TEST(RealFileSystem, DoesNotRenameOverAFolderThatHasEntries) {
  const Scratch folder;
  FileSystem& files = FileSystem::real();
  EXPECT_THROW(files.create_directory(folder / "a/x"), Error);
  files.create_directories(folder / "a/x/");
  files.create_directories(folder / "b/y");
  EXPECT_FALSE(files.rename(folder / "a", folder / "b"));
  files.discard(folder / "b");
  EXPECT_TRUE(files.rename(folder / "a", folder / "b"));
  EXPECT_THAT(files.list(folder / "b"), ElementsAre("x"));
  EXPECT_THAT(files.list(folder / "a"), testing::IsEmpty());
}

TEST(FileLocks, ExcludeUntilTheyAreDestroyed) {
  using enum FileLock::Mode;
  const Scratch folder;
  EXPECT_EQ(FileLock::probe(folder / "lock", kExclusive), FileLock::State::kFree);
  auto shared = FileLock::try_lock(folder / "lock", kShared);
  EXPECT_TRUE(FileLock::try_lock(folder / "lock", kShared));
  EXPECT_FALSE(FileLock::try_lock(folder / "lock", kExclusive));
  EXPECT_EQ(FileLock::probe(folder / "lock", kExclusive), FileLock::State::kHeld);
  shared.reset();
  EXPECT_TRUE(FileLock::try_lock(folder / "lock", kExclusive));
}

}  // namespace
}  // namespace limber::test
