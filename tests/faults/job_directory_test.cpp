// A real job whose directory is full, unreadable, moved or mistaken, or whose streams are closed.

#include <sys/mount.h>
#include <unistd.h>

#include <fstream>

#include "faults/fixture.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using testing::Optional;
using testing::SizeIs;

Arguments limber_command(Arguments arguments) {
  arguments.insert(arguments.begin(), program("limber"));
  return arguments;
}

class SmallDisk : public Faults {
 protected:
  void on_own_disk(const std::function<void()>& body) {
    fs::create_directory(directory);
    in_namespaces([&] {
      ASSERT_EQ(::mount("tmpfs", directory.c_str(), "tmpfs", 0, "size=4m"), 0);
      body();
    });
  }

  /// A ledger whose checkpoints take just over a quarter of the disk.
  static Trainer heavy(const LedgerOptions& options) {
    return [options](Job& job) {
      std::string ballast(1 << 20, 'x');
      const auto saved = job.track("ballast", ballast);
      train_ledger(job, options);
    };
  }

  void stop_after(int step) {
    const auto stop = at(Place::kBackward, 0, step - 1, [] { std::raise(SIGTERM); });
    ASSERT_TRUE(start(2, heavy({.at = stop})).all_exit_with(143));
    ASSERT_THAT(saved_step(), Optional(step));
  }

  static void fill(const fs::path& file) {
    std::ofstream filler(file);
    while (filler << std::string(4096, 'x') << std::flush) {
    }
  }
};

TEST_F(SmallDisk, FullOfOldCheckpointsStillTakesAStopARescueAndTheEnd) {
  on_own_disk([&] {
    for (const int step : {3, 6, 9, 12}) stop_after(step);
    ASSERT_TRUE(start(2, heavy({.at = at(Place::kBackward, 0, 14, die)})).all_exit_with(75, 0));
    EXPECT_THAT(saved_step(), Optional(14));
    EXPECT_TRUE(start(2, heavy({})).all_exit_with(0));
    EXPECT_THAT(saved_step(), Optional(2 * kStepsPerEpoch));
    EXPECT_THAT(checkpoints(), SizeIs(3));
  });
}

TEST_F(SmallDisk, WhollyFullDoesNotRefuseAStart) {
  on_own_disk([&] {
    for (const int step : {3, 6, 9}) stop_after(step);
    fill(directory / "filler");
    Cluster job = start(2, heavy({.at = at(Place::kBackward, 0, 10, die)}));
    job[0].await_output("resuming after step 9,");
    EXPECT_THAT(job[0].err(), HasSubstr("was deleted to make room"));
  });
}

TEST_F(SmallDisk, FilledByAKilledSaveDoesNotRefuseTheLauncher) {
  on_own_disk([&] {
    train_until(5);
    fs::create_directories(directory / "lease/1/save-0/draft");
    fill(directory / "lease/1/save-0/draft/states.bin");
    const Outcome outcome = run_command(
        limber_command({"run", "-n", "2", "--dir", directory, "--", program("ledger_trainer")}));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("resuming after step 5,"));
  });
}

using Unreadable = Faults;

TEST_F(Unreadable, IsNotDamageToAJobOrACommand) {
  // Permissions bind root only in a user namespace.
  const auto run_unprivileged = [&](Arguments command) {
    if (::geteuid() == 0) command.insert(command.begin(), {"unshare", "--user"});
    return run_command(command, as_rank(0, 1, directory));
  };
  LIMBER_NEEDS(run_unprivileged({"true"}).status == 0, "user namespaces, when run as root");
  for (const int step : {5, 10}) train_until(step);
  const auto before = saved_files();
  const fs::path states = checkpoints().front() / "states.bin";
  fs::permissions(states, fs::perms::none);

  const Arguments inspect = limber_command({"inspect", directory, "--json"});
  for (const Arguments& command :
       {Arguments{program("ledger_trainer")}, inspect,
        limber_command({"export", directory, "--state", "a", "--output", scratch / "a"})}) {
    const Outcome outcome = run_unprivileged(command);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("is unreadable"), Not(HasSubstr("damaged"))));
    if (command == inspect) {
      EXPECT_THAT(outcome.out, HasSubstr(R"("health": "unreadable")"));
    }
  }
  fs::permissions(states, fs::perms::owner_read);
  EXPECT_EQ(saved_files(), before);
}

class Moved : public Faults {
 protected:
  void move() { fs::rename(directory, moved); }

  /// Checks that nothing is at the old path, and goes on at the new one.
  void follow() {
    EXPECT_FALSE(exists(directory));
    directory = moved;
  }

  fs::path moved = fs::canonical(scratch.path()) / "moved";
};

TEST_F(Moved, ARunningJobSavesInTheNewPlaceAndSaysHowToGoOn) {
  Cluster job = start(2, {.epochs = 1'000'000, .at = at(Place::kBackward, 1, 5, [&] { move(); })},
                      {{"LIMBER_TRACE_EVERY", "10"}});
  EXPECT_EQ(job[0].wait(), 1);
  job[1].wait();
  EXPECT_THAT(job[0].err(), AllOf(HasSubstr("was moved to " + moved.string()),
                                  HasSubstr("start the job again with the new path")));
  follow();
  EXPECT_THAT(job[0].out() + job[0].err(),
              HasSubstr(fmt::format("left at step {}\n", saved_step().value_or(-1))));
}

TEST_F(Moved, ASurvivorSavesInTheNewPlace) {
  Cluster job = start(2, {.at = at(Place::kBackward, 0, 5, [&] {
                            move();
                            die();
                          })});
  EXPECT_TRUE(job.all_exit_with(75, 0));
  follow();
  EXPECT_THAT(saved_step(), Optional(5));
  expect_unharmed(2);
}

TEST_F(Moved, TheLauncherDoesNotRestartAtTheOldPath) {
  const Outcome outcome =
      run_command(limber_command({"run", "--dir", directory, "--max-restarts", "1", "--", "sh",
                                  "-c", R"(mv "$LIMBER_DIR" "$0"; exit 75)", moved}));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("was moved to " + moved.string()));
  follow();
}

using Mistaken = Faults;

TEST_F(Mistaken, ADirectoryInCheckpointsIsRefusedByTrainersAndCommands) {
  train_until(5);
  const auto before = saved_files();
  const std::string advice = "give the job directory, " + fs::canonical(directory).string() + ",";
  for (const fs::path& wrong : {directory / "checkpoints", checkpoints().front()}) {
    Cluster job(2, wrong, {program("ledger_trainer")});
    EXPECT_TRUE(job.all_exit_with(2));
    EXPECT_THAT(job[1].err(), HasSubstr(advice));
    for (const Arguments& arguments :
         {Arguments{"run", "--dir", wrong, "--", "true"},
          {"resize", wrong, "2"},
          {"inspect", wrong, "--json"},
          Arguments{"report", wrong},
          Arguments{"fit", wrong},
          {"export", wrong, "--state", "a", "--output", scratch / "a"}}) {
      const Outcome outcome = run_command(limber_command(arguments));
      EXPECT_EQ(outcome.status, 2) << arguments.front();
      EXPECT_THAT(outcome.err, HasSubstr(advice));
    }
  }
  EXPECT_EQ(saved_files(), before);
}

using ClosedStreams = Faults;

TEST_F(ClosedStreams, LendTheirNumbersToNoneOfATrainersFiles) {
  const auto check_streams = [](Job& job) {
    job.log("a line");
    for (const char* stream : {"/proc/self/fd/0", "/proc/self/fd/1", "/proc/self/fd/2"}) {
      if (fs::read_symlink(stream) != "/dev/null") throw Error("a file has the stream's number");
    }
  };
  Cluster job(2, directory, [&](int) {
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(stream);
    return run(check_streams);
  });
  EXPECT_TRUE(job.all_exit_with(0));
}

}  // namespace
}  // namespace limber::test
