#include <fcntl.h>
#include <sys/stat.h>

#include <array>

#include "launcher_fixture.hpp"
#include "limber/base/internal/descriptor.hpp"

namespace limber::test {
namespace {

using Output = Launcher;

TEST_F(Output, MarksEverythingButRank0sStandardOutput) {
  const Outcome outcome = run_command(run(2, "echo out; printf 'a\\rb' >&2"));
  EXPECT_THAT(lines_of(outcome.out), testing::UnorderedElementsAre("out", "[rank 1] out"));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("\n[rank 0] a\rb\n"), HasSubstr("\n[rank 1] a\rb\n")));
}

TEST_F(Output, PassesRank0sBytesAndInputUnchanged) {
  std::string bytes("nul\0\r\n\xff", 7);
  while (bytes.size() < 3'000'000) bytes += std::to_string(bytes.size());  // no two pieces alike
  bytes += "\nend";
  write_file(job / "input", bytes);
  const Outcome outcome =
      run_command(in_shell("exec \"$@\" < \"$INPUT\"", run(2, "cat")), {{"INPUT", job / "input"}});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(outcome.out == bytes);
}

TEST_F(Output, KeepsLinesWholeOnOnePipe) {
  const std::string script = R"(
      part=$(printf %03000d 0 | tr 0 $LIMBER_RANK)
      for i in $(seq 100); do
        printf $part; printf $part >&2; echo $part; echo $part >&2
      done)";
  const Outcome outcome = run_command(in_shell("\"$@\" 2>&1 | cat", run(3, script)));
  std::map<std::string, int> counts;
  for (const std::string& line : lines_of(outcome.out)) ++counts[line];
  EXPECT_EQ(counts[std::string(6000, '0')], 100);
  EXPECT_EQ(counts["[rank 0] " + std::string(6000, '0')], 100);
  EXPECT_EQ(counts["[rank 1] " + std::string(6000, '1')], 200);
  EXPECT_EQ(counts["[rank 2] " + std::string(6000, '2')], 200);
}

TEST_F(Output, ASlowerReaderLosesNothing) {
  const Outcome outcome =
      run_command(in_shell("\"$@\" | dd bs=200 | wc -c", run(1, "head -c 20000000 /dev/zero")));
  EXPECT_EQ(outcome.out, "20000000\n");
}

TEST_F(Output, AClosedStreamDoesNotDisturbTheJob) {
  const std::string script = "seq 100000 && seq 100000 >&2 && echo done > \"$LIMBER_DIR/saved0\"";
  for (const char* shell : {"set -o pipefail; \"$@\" 2>&1 | true", "\"$@\" <&- >&- 2>&-"}) {
    EXPECT_EQ(run_command(in_shell(shell, run(1, script))).status, 0);
    EXPECT_TRUE(std::filesystem::remove(job / "saved0"));
  }
}

TEST_F(Output, AReaderThatNeverReadsDoesNotPreventTheSave) {
  ASSERT_EQ(::mkfifo((job / "fifo").c_str(), 0600), 0);
  const Descriptor reader(::open((job / "fifo").c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  Process launcher(in_shell("exec \"$@\" > \"$FIFO\"", run(1, "exec \"$0\" flood")),
                   {{"FIFO", job / "fifo"}});
  const pid_t rank = await_pid("pid0");
  // The rank is held back once it has written more than the launcher will keep.
  ASSERT_TRUE(eventually([&] {
    const std::string io = read_file(fmt::format("/proc/{}/io", rank));
    return std::stoll(io.substr(io.find("wchar: ") + 7)) > (4 << 20);
  }));
  launcher.signal(SIGTERM);
  EXPECT_EQ(launcher.wait(), 143);
  EXPECT_THAT(saved(0), HasSubstr("one of 1"));
}

TEST_F(Output, AReaderThatStallsHoldsTheJobBackOnlyBriefly) {
  const Outcome outcome = run_command(
      in_shell(R"("$@" | { until [ -e "$JOB/written" ]; do sleep 0.05; done; tail -n 1; })",
               run(1, R"(seq 2000000; touch "$LIMBER_DIR/written")")),
      {{"JOB", job.path()}});
  EXPECT_EQ(outcome.out, "2000000\n");
}

TEST_F(Output, AStopDropsTheOldestOutputRatherThanHoardIt) {
  const std::string script = R"sh(
      trap : TERM; "$0"; yes $(printf %0999d 0) | head -c 60000000; echo last
      touch "$LIMBER_DIR/written")sh";
  Process launcher(
      in_shell(R"sh("$@" | { until [ -e "$JOB/written" ]; do sleep 0.01; done; tail -n 1; })sh",
               run(1, script)),
      {{"JOB", job.path()}});
  const pid_t wrapper = std::stoi(process_status(await_pid("pid0"), "PPid"));
  ::kill(std::stoi(process_status(wrapper, "PPid")), SIGTERM);
  launcher.wait();
  EXPECT_EQ(launcher.out(), "last\n");
  const std::string report = lines_of(launcher.err()).back();
  EXPECT_THAT(report, HasSubstr("bytes of output were dropped"));
  EXPECT_GT(std::stoll(report.substr(report.find(' '))), 50'000'000);
}

/// The launcher as the foreground job of a real terminal.
class Terminal : public Launcher {
 protected:
  void start(const Arguments& command) {
    ASSERT_TRUE(master_ && ::grantpt(master_.get()) == 0 && ::unlockpt(master_.get()) == 0);
    slave_ = Descriptor(::open(::ptsname(master_.get()), O_RDWR | O_NOCTTY | O_CLOEXEC));
    launcher.emplace(in_shell(R"(exec setsid --wait --ctty "$@" <>"$TTY" >&0 2>&0)", command),
                     Environment{{"TTY", ::ptsname(master_.get())}});
  }

  void press(char key) { ASSERT_EQ(::write(master_.get(), &key, 1), 1); }

  bool shows(std::string_view text) {
    return eventually([&] {
      std::array<char, 4096> buffer{};
      const ssize_t count = ::read(master_.get(), buffer.data(), buffer.size());
      if (count > 0) screen.append(buffer.data(), count);
      return screen.find(text) != std::string::npos;
    });
  }

  static constexpr char kCtrlC = 3;
  static constexpr char kCtrlZ = 26;
  std::optional<Process> launcher;
  std::string screen;

 private:
  Descriptor master_{::posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC)};
  Descriptor slave_;  // Keeps the terminal's last output readable after the launcher ends.
};

TEST_F(Terminal, OneCtrlCReachesEachRankOnce) {
  hold_saves();
  start(run(3, kFakeRank));
  await_ranks(3);
  press(kCtrlZ);
  ASSERT_TRUE(shows("not suspended"));
  press(kCtrlC);
  ASSERT_TRUE(shows("a second Ctrl-C"));
  for (int rank = 0; rank < 3; ++rank) ASSERT_TRUE(shows(fmt::format("rank {} is saving", rank)));
  release_saves();
  EXPECT_EQ(launcher->wait(), 143);
  for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(saved(rank), "one of 3, 1 interrupts");
}

TEST_F(Terminal, ASecondCtrlCEndsTheJobAtOnce) {
  hold_saves();
  start(run(2, kFakeRank));
  const auto ranks = await_ranks(2);
  press(kCtrlC);
  ASSERT_TRUE(shows("rank 0 is saving") && shows("rank 1 is saving"));
  press(kCtrlC);
  EXPECT_EQ(launcher->wait(), 130);
  EXPECT_FALSE(alive(ranks[0]) || alive(ranks[1]));
}

TEST_F(Terminal, ShowsRank0sProgressLineAtOnceAndErasesIt) {
  start(run(1, R"(printf "terminal $LIMBER_TERMINAL\r" >&2; read line; echo next >&2)"));
  ASSERT_TRUE(shows("\nterminal 1\r"));
  press('\n');
  EXPECT_TRUE(shows("\x1b[K[rank 0] next\r\n"));
  EXPECT_EQ(launcher->wait(), 0);
}

}  // namespace
}  // namespace limber::test
