#include <fcntl.h>

#include <csignal>
#include <future>
#include <thread>

#include "checkpoint/fixtures.hpp"
#include "limber/base/internal/file_lock.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/lease_watch.hpp"
#include "limber/checkpoint/internal/rescue.hpp"
#include "nfs/stand_in.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

class Nfs : public testing::Test {
 protected:
  Scratch job;
  NfsStandIn nfs;
};

TEST_F(Nfs, AFileIsFoundThoughItOrAFolderAboveWasMissed) {
  fs::create_directories(job / "runs/a");
  write_file(job / "runs/a/note", "text");
  for (const char* name : {"runs/a/note", "runs/a", "runs"}) {
    nfs.missed = job / name;
    EXPECT_EQ(read_small_file(job / "runs/a/note"), "text") << name;
    nfs.missed = job / name;
    EXPECT_EQ(FileSystem::real().open(job / "runs/a/note")->size(), 4) << name;
  }
  nfs.missed = job / "runs";
  replace_file(job / "runs/a/answer", "yes");
  EXPECT_EQ(read_file(job / "runs/a/answer"), "yes");
}

TEST_F(Nfs, AFileIsFoundThoughItsFolderSeemsUnchanged) {
  write_file(job / "note", "text");
  EXPECT_EQ(read_small_file(job / "note"), "text");
  nfs.missed_within_a_tick = true;
  nfs.missed = job / "note";
  EXPECT_EQ(read_small_file(job / "note"), "text");
}

TEST_F(Nfs, AStaleFileIsOpenedAgainButNotForEver) {
  write_file(job / "note", "text");
  nfs.stale_opens = nfs.stale_reads = 3;
  EXPECT_EQ(read_small_file(job / "note"), "text");
  nfs.stale_opens = 3;
  EXPECT_EQ(FileSystem::real().open(job / "note")->size(), 4);
  nfs.stale_reads = 1000;
  EXPECT_THAT([&] { read_small_file(job / "note"); }, ThrowsMessage<Error>(HasSubstr("Stale")));
}

TEST_F(Nfs, ARenameThatTheServerWasAskedForTwiceHasSucceeded) {
  nfs.rename_is_repeated = true;
  const Lease lease = Lease::acquire(job.path(), kPatience, {});
  CheckpointStore(job.path(), {.generation = lease.generation()}, {}).save(snapshot_at(1));
  EXPECT_EQ(steps_in(job.path()), Steps{1});
  EXPECT_THROW(std::ignore = FileSystem::real().rename(job / "absent", job / "lease"), Error);
}

/// Like an NFS client, it holds the folders that it has made by their handles, wherever they go.
class HandleFileSystem final : public FileSystem {
 public:
  std::unique_ptr<WritableFile> create(const Path& path) override {
    return real().create(held(path));
  }
  std::unique_ptr<ReadableFile> open(const Path& path) override { return real().open(path); }
  void create_directory(const Path& path) override {
    real().create_directory(held(path));
    handles_[path] = open_afresh(held(path), O_PATH);
  }
  void sync_directory(const Path& path) override { real().sync_directory(held(path / ".")); }
  bool rename(const Path& from, const Path& to) override {
    return real().rename(held(from), held(to));
  }
  void discard(const Path& path) override { real().discard(held(path)); }
  std::vector<std::string> list(const Path& path) override { return real().list(path); }
  bool exists(const Path& path) override { return real().exists(path); }

 private:
  [[nodiscard]] Path held(const Path& path) const {
    const auto handle = handles_.find(path.parent_path());
    if (handle == handles_.end()) return path;
    return Path("/proc/self/fd") / std::to_string(handle->second.get()) / path.filename();
  }

  std::map<Path, Descriptor> handles_;
};

TEST_F(Nfs, ASaveThatHoldsItsFoldersByHandleChangesNothingAfterATakeover) {
  nfs.deletes_nothing = true;  // as long as the successor is busy with what it has retired
  int fenced = 0;
  for (int moment = 0, operations = 0; moment <= operations; ++moment) {
    const Path directory = job / std::to_string(moment);
    CheckpointStore(directory, {.generation = 1}, {}).save(snapshot_at(1));
    std::optional<Steps> at_takeover;
    operations = 0;
    HandleFileSystem client;
    HookedFileSystem files(client, [&](std::string_view) {
      if (operations++ != moment) return;
      Lease::acquire(directory, kPatience, {});
      at_takeover = steps_in(directory);
    });
    try {
      CheckpointStore(directory, {.keep = 1, .generation = 1}, {}, files).save(snapshot_at(2));
    } catch (const LeaseLost&) {
      ++fenced;
    }
    EXPECT_EQ(steps_in(directory), at_takeover.value_or(Steps{2})) << "at operation " << moment;
  }
  EXPECT_GT(fenced, 15);
}

TEST_F(Nfs, TheFirstReleasesSaveCannotPublishByHandleAfterATakeover) {
  nfs.deletes_nothing = true;
  HandleFileSystem client;
  client.create_directories(job / "lease/1/save-0/draft");
  Lease::acquire(job.path(), kPatience, {});
  EXPECT_THROW(std::ignore = client.rename(job / "lease/1/save-0/draft", job / "published"), Error);
}

TEST(NfsLocks, ReachOtherHostsOnlyIfTheServerKeepsThem) {
  const std::string mounts =
      "21 1 0:20 / /tmp rw - tmpfs tmpfs rw\n"
      "30 1 0:52 / /a rw shared:1 - nfs4 files:/a rw,vers=4.2,hard,local_lock=none,addr=10.0.0.1\n"
      "31 1 0:53 / /b rw - nfs files:/b rw,vers=3,nolock,local_lock=all,addr=10.0.0.1\n"
      "32 1 0:54 / /c rw - nfs files:/c rw,vers=3,local_lock=flock\n"
      "33 1 0:55 / /d rw - nfs [fd00::1]:/d rw,vers=3,local_lock=posix\n";
  EXPECT_EQ(lock_server_of("0:52", mounts), "files");
  EXPECT_EQ(lock_server_of("0:55", mounts), "[fd00::1]");
  for (const char* device : {"0:20", "0:53", "0:54", "0:5"}) {
    EXPECT_EQ(lock_server_of(device, mounts), std::nullopt) << device;
  }
}

class NfsWithoutLocks : public Nfs {
 protected:
  NfsWithoutLocks() { nfs.grants_every_lock = true; }

  [[noreturn]] static void hang() {
    fmt::print("ready\n");
    std::fflush(stdout);
    while (true) ::pause();
  }

  static std::unique_ptr<Process> on_another_host(const std::function<int()>& main) {
    auto process = std::make_unique<Process>(main, Environment());
    process->await_output("ready");
    return process;
  }

  std::unique_ptr<Process> start_holder() {
    return on_another_host([&]() -> int {
      const Lease lease = Lease::acquire(job.path(), kPatience, {});
      hang();
    });
  }

  static void kill(Process& process) {
    process.signal(SIGKILL);
    process.wait();
  }

  /// Longer than the silence after which a process counts as dead.
  static constexpr Seconds kLong{1.5};
};

TEST_F(NfsWithoutLocks, AHolderIsSeenForAsLongAsItLives) {
  const auto holder = start_holder();
  EXPECT_EQ(Lease::held_generation(job.path()), 1);
  EXPECT_THROW(Lease::acquire(job.path(), kPatience, {}), UsageError);
  kill(*holder);
  EXPECT_EQ(Lease::held_generation(job.path()), std::nullopt);
}

TEST_F(NfsWithoutLocks, ALaunchWaitsForTheSurvivorsOfTheLast) {
  const auto holder = start_holder();
  const auto member = on_another_host([&]() -> int {
    const Lease lease = Lease::join(job.path(), 1);
    hang();
  });
  kill(*holder);
  EXPECT_TRUE(LeaseWatch(job.path()).look().members_remain);
  auto next =
      std::async(std::launch::async, [&] { return Lease::acquire(job.path(), kPatience, {}); });
  EXPECT_EQ(next.wait_for(kLong), std::future_status::timeout);
  kill(*member);
  ASSERT_EQ(next.wait_for(kPatience / 2), std::future_status::ready);
  EXPECT_EQ(next.get().generation(), 2);
}

TEST_F(NfsWithoutLocks, ALaunchFollowsAnOrderlyEndAtOnce) {
  const auto last = on_another_host([&] {
    const Lease lease = Lease::acquire(job.path(), kPatience, {});
    Lease::join(job.path(), 1);
    fmt::print("ready\n");
    return std::fflush(stdout);
  });
  ASSERT_EQ(last->wait(), 0);
  EXPECT_EQ(Lease::acquire(job.path(), kPatience, {}, [] { return true; }).generation(), 2);
}

TEST_F(NfsWithoutLocks, ASurvivorSavesOnlyOnceTheElectedOneHasDied) {
  const auto elected = on_another_host([&] {
    return static_cast<int>(
        save_as_survivor(job.path(), 1, []() -> std::int64_t { hang(); }, kPatience, {}));
  });
  LogCapture log;
  auto saved = std::async(std::launch::async, [&] {
    return save_as_survivor(job.path(), 1, [] { return 3; }, kPatience, log.logger());
  });
  EXPECT_EQ(saved.wait_for(kLong), std::future_status::timeout);
  kill(*elected);
  EXPECT_EQ(saved.get(), 3);
  EXPECT_EQ(log.text(), "");
}

}  // namespace
}  // namespace limber::test
