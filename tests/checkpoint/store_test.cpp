#include <sys/stat.h>

#include <random>

#include "fixtures.hpp"
#include "forge.hpp"
#include "limber/checkpoint/internal/manifest.hpp"
#include "memory_file_system.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

class Store : public testing::Test {
 protected:
  CheckpointStore open(StoreOptions options = {}, FileSystem& files = FileSystem::real()) {
    return {job.path(), options, log.logger(), files};
  }

  Scratch job;
  LogCapture log;
};

TEST_F(Store, StartsEmptyEvenAfterTheWriteCheck) {
  CheckpointStore store(job / "a/new/job", {}, {});
  EXPECT_EQ(store.load_newest(), std::nullopt);
  store.check_writable();
  EXPECT_TRUE(std::filesystem::is_empty(job / "a/new/job/checkpoints"));
}

TEST_F(Store, RestoresAnyNameAndAnyBytes) {
  Snapshot snapshot{.step = std::numeric_limits<std::int64_t>::max(), .epoch = 7};
  for (const char* name :
       {"", "../../x", "100%41", "a\nb\"", "\xff\xfe", "größe", "manifest.json"}) {
    snapshot.states[name] = name;
  }
  std::mt19937 random(1);
  std::generate_n(std::back_inserter(snapshot.states[std::string("nul\0", 4)]), 700'001,
                  std::ref(random));
  open().save(snapshot);
  EXPECT_TRUE(open().load_newest() == snapshot);

  open({.generation = 1}).save({});
  EXPECT_EQ(open().load_newest(), Snapshot());
}

TEST_F(Store, OpensTheCommittedCheckpointOfFormat1) {
  const Snapshot expected{
      .step = 1234,
      .epoch = 5,
      .states = {{"empty", ""}, {"größe 100%", "text"}, {"model", {"\x00\x01\xfe\xff", 4}}}};
  EXPECT_EQ(CheckpointStore(source_path("tests/checkpoint/format1"), {}, {}).load_newest(),
            expected);
}

TEST_F(Store, JoinsTheShardsOfAState) {
  const Path saved = open().save({.step = 1, .states = {{"a", "left "}, {"b", "right"}}});
  Manifest manifest = decode_manifest(read_file(saved / "manifest.json"));
  manifest.states[0].shards.push_back(manifest.states[1].shards[0]);
  manifest.states.pop_back();
  write_file(saved / "manifest.json", encode_manifest(manifest));
  EXPECT_EQ(open().load_newest(), (Snapshot{.step = 1, .states = {{"a", "left right"}}}));
}

TEST_F(Store, KeepsTheLastFewAndLeavesOtherFilesAlone) {
  open().check_writable();
  write_file(job / "checkpoints/notes.txt", "mine");
  for (const int step : {8, 9, 10, 11, 100}) open().save(snapshot_at(step));
  EXPECT_EQ(steps_in(job.path()), (Steps{100, 11, 10}));
  EXPECT_EQ(read_file(job / "checkpoints/notes.txt"), "mine");
  EXPECT_TRUE(std::filesystem::is_empty(job / "lease/0"));
  EXPECT_THAT([&] { open({.keep = 0}); }, ThrowsMessage<UsageError>(HasSubstr("keep is 0")));
}

TEST_F(Store, PrefersTheLaterSaveOfOneStep) {
  for (int epoch = 0; epoch < 12; ++epoch) {
    open({.keep = 2}).save({.step = 5, .epoch = epoch});
    EXPECT_EQ(open().load_newest()->epoch, epoch);
  }
}

TEST_F(Store, ASlowSaveDoesNotDisplaceALaterStep) {
  open({.keep = 1}).save(snapshot_at(150));
  open({.keep = 1}).save(snapshot_at(100));
  EXPECT_EQ(open().load_newest(), snapshot_at(150));
}

TEST_F(Store, DetectsEveryFlippedBitAndEveryTruncation) {
  open().save(snapshot_at(1));
  const Path newest = open().save(snapshot_at(2));
  for (const Path& file : {newest / "manifest.json", newest / "states.bin"}) {
    const std::string good = read_file(file);
    for (std::size_t at = 0; at < good.size(); ++at) {
      std::string flipped = good;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << (at % 8)));
      for (const std::string& bad : {flipped, good.substr(0, at)}) {
        std::filesystem::remove(file);  // Replacing a file makes ext4 wait for the disk.
        write_file(file, bad);
        ASSERT_EQ(open().load_newest(), snapshot_at(1)) << file << " at " << at;
      }
    }
    write_file(file, good);
    EXPECT_EQ(open().load_newest(), snapshot_at(2));
  }
}

TEST_F(Store, FallsBackFromEveryKindOfDamageAndSaysWhy) {
  namespace fs = std::filesystem;
  const Path older = open().save(snapshot_at(1));
  const auto forged = [](const char* from, const char* to) {
    return [=](const Path& at) { forge(at, from, to); };
  };
  const std::vector<std::pair<std::string, std::function<void(const Path&)>>> damages = {
      {"manifest.json: No such file", [](const Path& at) { fs::remove(at / "manifest.json"); }},
      {"states.bin: No such file", [](const Path& at) { fs::remove(at / "states.bin"); }},
      {"99 bytes instead of 25", [](const Path& at) { fs::resize_file(at / "states.bin", 99); }},
      {"longer than the limit",
       [](const Path& at) { fs::resize_file(at / "manifest.json", 1LL << 34); }},
      {"not a regular file",
       [](const Path& at) {
         fs::remove(at / "states.bin");
         ::mkfifo((at / "states.bin").c_str(), 0600);
       }},
      {"Not a directory",
       [](const Path& at) {
         fs::remove_all(at);
         write_file(at, "");
       }},
      {"\"model\" does not match",
       [&](const Path& at) { write_file(at / "states.bin", read_file(older / "states.bin")); }},
      {"that of step 3", forged("\"step\": 2", "\"step\": 3")},
      {"too few for state", forged("\"size\": 13", "\"size\": 18446744073709551615")},
      {"\"size\" is out of range", forged("\"size\": 12", "\"size\": -1")},
      {"overlap", forged("\"offset\": 12", "\"offset\": 0")},
      {"not in its folder", forged("states.bin", "../states.bin")},
      {"a state twice", forged("optimizer", "model")},
      {"malformed", forged("\"states\"", "\"states")},
  };
  for (const auto& [reason, damage] : damages) {
    const Path newest = open().save(snapshot_at(2));
    damage(newest);
    LogCapture warnings;
    EXPECT_EQ(CheckpointStore(job.path(), {}, warnings.logger()).load_newest(), snapshot_at(1));
    EXPECT_THAT(warnings.text(), AllOf(HasSubstr(newest.string()), HasSubstr(reason)));
    fs::remove_all(newest);
  }
}

TEST_F(Store, RefusesToStartWhenNoneIsGoodAndDeletesNothing) {
  for (const int step : {1, 2}) write_file(open().save(snapshot_at(step)) / "states.bin", "x");
  EXPECT_THAT([&] { open().load_newest(); }, ThrowsMessage<Error>(HasSubstr("is damaged")));
  EXPECT_EQ(steps_in(job.path(), CheckpointHealth::kDamaged), (Steps{2, 1}));
}

TEST_F(Store, NamesANewerFormatAndNeverSkipsOrPrunesIt) {
  open().save(snapshot_at(1));
  forge(open().save(snapshot_at(2)), "\"format\": 1", "\"format\": 7");
  EXPECT_THAT([&] { open().load_newest(); }, ThrowsMessage<Error>(HasSubstr("format version 7")));
  open({.keep = 1}).save(snapshot_at(3));
  EXPECT_EQ(steps_in(job.path(), CheckpointHealth::kNewerFormat), Steps{2});
}

TEST_F(Store, DamagedCheckpointsDoNotCountAsKept) {
  open().save(snapshot_at(10));
  for (const int step : {20, 30}) {
    write_file(open().save(snapshot_at(step)) / "states.bin", std::string(27, 'x'));
  }
  CheckpointStore store = open({.keep = 2, .generation = 1});
  ASSERT_EQ(store.load_newest(), snapshot_at(10));
  store.save(snapshot_at(11));
  EXPECT_EQ(steps_in(job.path()), (Steps{11, 10}));
  store.save(snapshot_at(12));
  EXPECT_EQ(steps_in(job.path()), (Steps{12, 11}));
  EXPECT_EQ(steps_in(job.path(), CheckpointHealth::kDamaged), Steps{});
}

TEST_F(Store, AReaderIsNotFooledByPruningAtAnyMoment) {
  std::int64_t step = 0;
  open().save(snapshot_at(step));
  for (int moment = 0, operations = 0; moment <= operations; ++moment) {
    operations = 0;
    HookedFileSystem files(FileSystem::real(), [&](std::string_view) {
      if (operations++ == moment) open({.keep = 1}).save(snapshot_at(++step));
    });
    const std::optional<Snapshot> loaded = open({}, files).load_newest();
    EXPECT_EQ(loaded, snapshot_at(step));
  }
  EXPECT_GE(step, 3);
  EXPECT_EQ(log.text(), "");
}

TEST_F(Store, TwoSaversLeaveTheLaterStepHoweverTheyInterleave) {
  for (const int other_step : {4, 5, 6}) {
    for (int moment = 0, operations = 0; moment <= operations; ++moment) {
      operations = 0;
      MemoryFileSystem disk;
      open({}, disk).save(snapshot_at(1));
      bool both = false;
      HookedFileSystem files(disk, [&](std::string_view) {
        if (operations++ != moment) return;
        open({.keep = 1}, disk).save(snapshot_at(other_step));
        both = true;
      });
      open({.keep = 1}, files).save(snapshot_at(5));
      EXPECT_EQ(open({}, disk).load_newest(), snapshot_at(both ? std::max(5, other_step) : 5));
    }
  }
  EXPECT_EQ(log.text(), "");
}

TEST_F(Store, APowerCutAtAnyOperationLeavesTheOldStateOrTheNew) {
  MemoryFileSystem disk;
  std::mt19937 random(1);
  std::set<std::optional<std::int64_t>> recovered_steps;
  // The first round loses everything unsynced, the second nothing, the others a random part.
  const auto cut_power = [&] {
    for (int round = 0; round < 12; ++round) {
      MemoryFileSystem after =
          disk.after_crash([&] { return round < 2 ? round == 1 : random() % 4 != 0; });
      CheckpointStore relaunch(job.path(), {.generation = 1}, log.logger(), after);
      const std::optional<Snapshot> loaded = relaunch.load_newest();
      if (loaded) {
        EXPECT_EQ(*loaded, snapshot_at(loaded->step));
      }
      recovered_steps.insert(loaded ? std::optional(loaded->step) : std::nullopt);
      if (round < 3) {
        relaunch.save(snapshot_at(99));
        EXPECT_EQ(relaunch.load_newest(), snapshot_at(99));
      }
    }
  };
  HookedFileSystem files(disk, [&](std::string_view) { cut_power(); });
  std::optional<std::int64_t> previous;
  for (const std::int64_t step : {1, 2, 3}) {
    recovered_steps.clear();
    open({.keep = 1}, files).save(snapshot_at(step));
    EXPECT_THAT(recovered_steps, testing::ElementsAre(previous, step));
    recovered_steps.clear();
    cut_power();
    EXPECT_THAT(recovered_steps, testing::ElementsAre(step));
    previous = step;
  }
  EXPECT_EQ(log.text(), "") << "a checkpoint was visible before it was complete";
}

TEST_F(Store, AFailureAtAnyOperationLeavesTheOldStateOrTheNew) {
  int failed_saves = 0;
  for (const bool lasting : {false, true}) {
    for (int moment = 0, operations = 0; moment <= operations; ++moment) {
      operations = 0;
      MemoryFileSystem disk;
      open({}, disk).save(snapshot_at(1));
      HookedFileSystem files(disk, [&](std::string_view operation) {
        if (operation == "discard") return;
        const int index = operations++;
        if (lasting ? index >= moment : index == moment) throw Error("Input/output error");
      });
      std::vector<Snapshot> allowed = {snapshot_at(2)};
      try {
        open({.keep = 1}, files).save(snapshot_at(2));
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr("Input/output error"));
        allowed.push_back(snapshot_at(1));
        ++failed_saves;
      }
      MemoryFileSystem after = disk.after_crash([] { return false; });
      EXPECT_THAT(allowed, testing::Contains(open({}, after).load_newest()));
      EXPECT_THAT(allowed, testing::Contains(open({}, disk).load_newest()));
      EXPECT_THAT(disk.list(job / "lease/0"), testing::IsEmpty()) << "at operation " << moment;
    }
  }
  EXPECT_GT(failed_saves, 30);
}

TEST_F(Store, SyncsFourTimesHoweverManyStatesThereAre) {
  Snapshot snapshot = snapshot_at(1);
  for (int state = 0; state < 50; ++state) snapshot.states[std::to_string(state)] = "x";
  open().save(snapshot);
  int syncs = 0;
  HookedFileSystem files(FileSystem::real(),
                         [&](std::string_view name) { syncs += name == "sync"; });
  open({.keep = 1}, files).save(snapshot);
  EXPECT_EQ(syncs, 4);
}

TEST_F(Store, NamesADirectoryThatCannotBeWritten) {
  write_file(job / "checkpoints", "a file in the way");
  EXPECT_THAT([&] { open().check_writable(); },
              ThrowsMessage<Error>(HasSubstr(job.path().string())));
}

TEST_F(Store, ARealFullOrReadOnlyDiskLeavesTheLastCheckpoint) {
  const auto on_small_disk = [&](const std::string& script) {
    return run_command({"unshare", "--map-root-user", "--mount", "sh", "-ec",
                        "mount -t tmpfs -o size=256k tmpfs \"$1\"\n" + script,
                        program("checkpoint_peer"), job.path()});
  };
  LIMBER_NEEDS(on_small_disk("").status == 0, "user namespaces, to mount a disk of its own");

  EXPECT_THAT(on_small_disk(R"("$0" "$1" 0 1000 900000 load 100000 load)").out,
              testing::MatchesRegex("saved 1000\n.*step 900000 was not saved.*No space left on "
                                    "device\nloaded 1000\nsaved 100000\nloaded 100000\n"));
  const Outcome read_only = on_small_disk(R"(
      mkdir "$1/checkpoints"; mount -t tmpfs tmpfs "$1/checkpoints"; "$0" "$1" 0 check
      umount "$1/checkpoints"; "$0" "$1" 0 1000
      mount -o remount,bind,ro "$1"; "$0" "$1" 0 || "$0" "$1" 2 || ls "$1/checkpoints")");
  EXPECT_THAT(read_only.out,
              AllOf(HasSubstr(job.path().string() + " is not writable"),
                    HasSubstr("Read-only file system"), HasSubstr("step-0000001000")));
}

}  // namespace
}  // namespace limber::test
