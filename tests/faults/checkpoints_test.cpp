// A real job's checkpoints, on disks that are slow, full, read-only or damaged.

#include <sys/mount.h>
#include <sys/resource.h>

#include <cmath>
#include <fstream>
#include <thread>

#include "checkpoint/forge.hpp"
#include "faults/fixture.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using testing::Optional;
using testing::SizeIs;

void flip_bit(const fs::path& file) {
  std::string bytes = read_file(file);
  bytes[bytes.size() / 2] ^= 1;
  write_file(file, bytes);
}

Outcome inspect(const fs::path& directory) {
  return run_command({program("limber"), "inspect", directory});
}

using Saves = Faults;

TEST_F(Saves, ByStepsKeepTheLastThree) {
  const auto keep_pace = [&](const Moment& moment) {
    if (moment.place != Place::kBackward && moment.place != Place::kEpochEnd) return;
    EXPECT_TRUE(eventually([&] { return saved_step().value_or(0) >= moment.job.steps() / 4 * 4; }));
  };
  ASSERT_TRUE(
      start(2, {.at = keep_pace}, {{"LIMBER_CHECKPOINT_EVERY_STEPS", "4"}}).all_exit_with(0));
  ASSERT_THAT(checkpoints(), SizeIs(3));
  EXPECT_THAT(checkpoints().back().string(), HasSubstr("step-0000000028"));
}

TEST_F(Saves, ByTimeOutliveTheDeathOfEveryRank) {
  EXPECT_GT(Settings().checkpoint.every_seconds, 0);
  const auto crash = [&](const Moment& moment) {
    at(Place::kBackward, 0, 2, [] { std::this_thread::sleep_for(Seconds(0.1)); })(moment);
    if (moment.place != Place::kBackward || moment.job.steps() != 6) return;
    EXPECT_TRUE(eventually([&] { return saved_step().has_value(); }));
    if (moment.job.rank() == 0) write_file(scratch / "ready", "");
    hang();
  };
  {
    const Cluster job = start(2, {.at = crash}, {{"LIMBER_CHECKPOINT_EVERY_SECONDS", "0.05"}});
    await_file(scratch / "ready");
  }
  expect_unharmed(2);
}

TEST_F(Saves, AnyRankCanAskForOne) {
  const auto ask = [&](const Moment& moment) {
    at(Place::kBackward, 1, 6, [&] { moment.job.checkpoint(); })(moment);
    at(Place::kBackward, 1, 9,
       [&] { EXPECT_TRUE(eventually([&] { return saved_step() == 7; })); })(moment);
  };
  EXPECT_TRUE(start(2, {.at = ask}).all_exit_with(0));
}

TEST_F(Saves, ASlowDiskStallsNothingMixesNothingAndTakesBoundedMemory) {
  constexpr long kStateKiB = 8 << 10;
  constexpr int kLastStep = 30;
  const auto peak_kib = [] {
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  Cluster job = start(1, [&](Job& own) {
    std::string ballast(kStateKiB << 10, 'x');
    const auto saved = own.track("ballast", ballast);
    long early_peak = 0;
    train_ledger(own, {.at = [&](const Moment& moment) {
                   if (moment.place != Place::kUpdate) return;
                   if (own.steps() == 0) {
                     before_each_sync([&] {
                       write_file(scratch / "writing", "");
                       await_file(scratch / "go");
                     });
                   }
                   if (own.steps() == 1) await_file(scratch / "writing");
                   if (own.steps() == 6) early_peak = peak_kib();
                   if (own.steps() < kLastStep) return own.checkpoint();
                   own.log("grew by {}", peak_kib() - early_peak < kStateKiB ? "little" : "much");
                   await_file(scratch / "go");
                 }});
  });
  job[0].await_output("grew by");
  EXPECT_THAT(job[0].out(), HasSubstr("grew by little"));
  EXPECT_EQ(saved_step(), std::nullopt);
  write_file(scratch / "go", "");
  ASSERT_TRUE(job.all_exit_with(0));

  // The first was being written while training went on for 29 steps.
  while (checkpoints().size() > 1) fs::remove_all(checkpoints().front());
  EXPECT_THAT(saved_step(), Optional(1));
  expect_unharmed(1);
}

TEST_F(Saves, WaitWhileGradientsAreNotFiniteSoThatRuinedWeightsPruneNothing) {
  const auto diverge = [&](const Moment& moment) {
    if (moment.place != Place::kBackward) return;
    const std::int64_t step = moment.job.steps();
    // Step 4 is skipped, so its save follows step 5. Every step from 10 on is skipped.
    if (step == 3 || step >= 9) moment.gradient[0] = std::nanf("");
    if (step == 6) {
      EXPECT_TRUE(eventually([&] { return saved_step() == 5; }));
    }
  };
  Cluster job = start(1, {.at = diverge, .audit = false},
                      {{"LIMBER_CHECKPOINT_EVERY_STEPS", "4"}, {"LIMBER_CHECKPOINT_KEEP", "1"}});
  EXPECT_TRUE(job.all_exit_with(1));
  EXPECT_THAT(saved_step(), Optional(8));
}

TEST_F(Saves, AStateThatCannotBeCopiedFailsOnlyThatSave) {
  const Trainer trainer = [](Job& own) {
    const auto save = [&](std::ostream&) {
      if (own.steps() == 10) throw std::bad_alloc();
    };
    const auto saved = own.track("fragile", save, [](std::istream&) {});
    train_ledger(own, {});
  };
  Cluster job = start(2, trainer, {{"LIMBER_CHECKPOINT_EVERY_STEPS", "10"}});
  EXPECT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job[0].err(), HasSubstr("a background save failed: cannot save state \"fragile\""));
  EXPECT_THAT(saved_step(), Optional(2 * kStepsPerEpoch));
}

class HungDisk : public Faults {
 protected:
  HungDisk() { train_until(5); }

  /// Resumes the job, whose every sync hangs from step 6 on.
  Cluster resume(int replicas, const Hook& hook) {
    const auto with_hang = [&](const Moment& moment) {
      if (moment.place == Place::kEpochStart && moment.job.epoch() == 0) before_each_sync(hang);
      hook(moment);
    };
    return start(replicas, {.at = with_hang}, {{"LIMBER_TIMEOUT_SAVE", "0.2"}});
  }
};

TEST_F(HungDisk, FailsTheSaveOnAStopOrALossAtItsDeadline) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    Cluster job = resume(3, at(Place::kBackward, 0, 8, [=] { std::raise(signal); }));
    EXPECT_TRUE(job.all_exit_with(1, signal == SIGKILL ? 0 : -1));
    EXPECT_THAT(job[1].err(), HasSubstr("within 0.2 s (timeout.save)"));
  }
  EXPECT_THAT(saved_step(), Optional(5));
  expect_unharmed(2);
}

TEST_F(HungDisk, IsReportedWhileTrainingGoesOnAndDoesNotKeepAFailedRankAlive) {
  Cluster job = resume(1, [&](const Moment& moment) {
    at(Place::kBackward, 0, 6, [&] { moment.job.checkpoint(); })(moment);
    // Each later step outlasts the timeout, until the report has been seen.
    if (moment.place != Place::kBackward || moment.job.steps() < 7) return;
    if (eventually([&] { return exists(scratch / "seen"); }, Seconds(0.3))) throw Error("enough");
  });
  job[0].await_output("step 7 within 0.2 s (timeout.save); training goes on unsaved");
  write_file(scratch / "seen", "");
  EXPECT_EQ(job[0].wait(), 1);
}

using Damage = Faults;

TEST_F(Damage, OfAnyKindFallsBackToTheNewestGoodCheckpoint) {
  const std::map<std::string, std::function<void(const fs::path&)>> kinds = {
      {"flipped-state", [](const fs::path& folder) { flip_bit(folder / "states.bin"); }},
      {"flipped-manifest", [](const fs::path& folder) { flip_bit(folder / "manifest.json"); }},
      {"truncated", [](const fs::path& folder) { fs::resize_file(folder / "states.bin", 100); }},
      {"no-states", [](const fs::path& folder) { fs::remove(folder / "states.bin"); }},
      {"no-manifest", [](const fs::path& folder) { fs::remove(folder / "manifest.json"); }},
      {"huge-length",
       [](const fs::path& folder) { forge(folder, "\"size\": ", "\"size\": 9999999999"); }}};
  for (const auto& [name, damage] : kinds) {
    SCOPED_TRACE(name);
    directory = scratch / name;
    for (const int step : {5, 10}) train_until(step);
    damage(checkpoints().front());
    const Outcome health = inspect(directory);
    EXPECT_EQ(health.status, 0);
    EXPECT_THAT(health.out, AllOf(HasSubstr("damaged"), HasSubstr("good")));

    Cluster job = start(2, {.at = at(Place::kBackward, 1, 7, die)});
    ASSERT_TRUE(job.all_exit_with(75, 1));
    EXPECT_THAT(job[0].err(), AllOf(HasSubstr("skipping the damaged checkpoint"),
                                    HasSubstr("resuming after step 5,")));
    expect_unharmed(2);
  }
}

TEST_F(Damage, ToAllRefusesToStartAndDeletesNothing) {
  for (const int step : {5, 10}) train_until(step);
  for (const fs::path& folder : checkpoints()) flip_bit(folder / "states.bin");
  const auto before = saved_files();
  Cluster job = start(3, [](Job&) { ADD_FAILURE() << "the trainer ran"; });
  EXPECT_TRUE(job.all_exit_with(1));
  EXPECT_THAT(job[2].err(), HasSubstr("damaged"));
  EXPECT_EQ(saved_files(), before);
  EXPECT_EQ(inspect(directory).status, 1);
}

using Resuming = Faults;

TEST_F(Resuming, ANewerFormatIsNamed) {
  for (const int step : {5, 10}) train_until(step);
  forge(checkpoints().front(), "\"format\": 1", "\"format\": 7");
  const auto before = saved_files();
  Cluster job = start(2, LedgerOptions());
  EXPECT_TRUE(job.all_exit_with(1));
  EXPECT_THAT(job[1].err(), HasSubstr("format version 7"));
  EXPECT_EQ(saved_files(), before);
}

TEST_F(Resuming, AChangedDatasetSizeIsNamed) {
  train_until(5);
  const auto before = saved_files();
  Cluster job = start(2, {.samples = 1000});
  EXPECT_TRUE(job.all_exit_with(2));
  EXPECT_THAT(job[0].err(), AllOf(HasSubstr("the dataset's size is 1000"), HasSubstr("1003")));
  EXPECT_EQ(saved_files(), before);
}

// Two replicas of `ledger_trainer samples=100 batch=8 epochs=3` were stopped in the second epoch.
// The folder is never regenerated: every later version must finish this job.
TEST_F(Resuming, AJobStoppedInFormat1Finishes) {
  fs::copy(source_path("tests/faults/format1"), directory, fs::copy_options::recursive);
  Cluster job = start(3, {.samples = 100, .epochs = 3, .loader = {.batch_size = 8}});
  ASSERT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job[0].err(), HasSubstr("resuming after step 19, epoch 1"));
  EXPECT_THAT(job[0].out(), HasSubstr(R"("steps": 39, "samples": 300, "applied": 300)"));
}

/// Each test's job directory is a small file system of its own.
class Disk : public Faults {
 protected:
  void on_own_disk(const std::function<void()>& body) {
    fs::create_directory(directory);
    in_namespaces([&] {
      ASSERT_EQ(::mount("tmpfs", directory.c_str(), "tmpfs", 0, "size=1m"), 0);
      train_until(5);
      body();
    });
  }

  void fill() {
    std::ofstream filler(directory / "filler");
    while (filler << std::string(4096, 'x') << std::flush) {
    }
  }

  // A second mount, since one with open lock files cannot be made read-only.
  void make_read_only() {
    const char* path = directory.c_str();
    ASSERT_EQ(::mount(path, path, nullptr, MS_BIND, nullptr), 0);
    ASSERT_EQ(::mount(nullptr, path, nullptr, MS_REMOUNT | MS_BIND | MS_RDONLY, nullptr), 0);
  }

  void mend() {
    std::error_code read_only;
    if (!fs::remove(directory / "filler", read_only)) ::umount2(directory.c_str(), MNT_DETACH);
  }

  const std::map<std::string, std::function<void()>> failures = {
      {"No space left on device", [this] { fill(); }},
      {"Read-only file system", [this] { make_read_only(); }}};
};

TEST_F(Disk, AFailedPeriodicSaveIsLoggedAndTrainingGoesOn) {
  for (const auto& failure : failures) {
    on_own_disk([&] {
      const auto before = saved_files();
      const auto hook = [&](const Moment& moment) {
        at(Place::kBackward, 0, 6, failure.second)(moment);
        at(Place::kBackward, 0, 19, [&] {
          moment.job.log("went on");
          await_file(scratch / failure.first);
        })(moment);
      };
      Cluster job = start(2, {.at = hook}, {{"LIMBER_CHECKPOINT_EVERY_STEPS", "10"}});
      job[0].await_output("went on");
      job[0].await_output("a background save failed");
      EXPECT_THAT(job[0].err(), HasSubstr(failure.first));
      EXPECT_EQ(saved_files(), before);
      mend();
      write_file(scratch / failure.first, "");
      EXPECT_TRUE(job.all_exit_with(0));
      EXPECT_THAT(saved_step(), Optional(2 * kStepsPerEpoch));
    });
  }
}

TEST_F(Disk, AFailedSaveOnAStopOrALossExits1) {
  for (const auto& failure : failures) {
    for (const int signal : {SIGTERM, SIGKILL}) {
      on_own_disk([&] {
        const auto before = saved_files();
        Cluster job = start(3, {.at = at(Place::kBackward, 2, 8, [&] {
                                  failure.second();
                                  std::raise(signal);
                                })});
        EXPECT_TRUE(job.all_exit_with(1, signal == SIGKILL ? 2 : -1));
        EXPECT_THAT(job[1].err(), AllOf(HasSubstr("cannot save step"), HasSubstr(failure.first)));
        EXPECT_EQ(saved_files(), before);
        mend();
        EXPECT_TRUE(start(2, LedgerOptions()).all_exit_with(0));
      });
    }
  }
}

TEST_F(Disk, AnUnwritableDirectoryIsReportedAtTheStart) {
  for (const auto& failure : failures) {
    on_own_disk([&] {
      failure.second();
      Cluster job = start(1, [](Job&) { ADD_FAILURE() << "the trainer ran"; });
      EXPECT_TRUE(job.all_exit_with(1));
      EXPECT_THAT(job[0].err(), AllOf(HasSubstr(directory.string()), HasSubstr(failure.first)));
      EXPECT_THAT(saved_step(), Optional(5));
    });
  }
}

}  // namespace
}  // namespace limber::test
