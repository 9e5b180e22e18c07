#include "faults/fixture.hpp"

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "limber/base/internal/descriptor.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "support/tools.hpp"

namespace {

std::function<void()> sync_hook;

}  // namespace

// Replaces the C library's for this program, Limber included.
extern "C" int fsync(int fd) {
  if (sync_hook) sync_hook();
  return static_cast<int>(::syscall(SYS_fsync, fd));
}

namespace limber::test {
namespace {

constexpr int kNoNamespaces = 77;

bool write_setting(const char* path, const std::string& text) {
  return static_cast<bool>(std::ofstream(path) << text << std::flush);
}

bool enter_namespaces() {
  const std::string user = fmt::format("0 {} 1", ::getuid());
  const std::string group = fmt::format("0 {} 1", ::getgid());
  if (::unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET) != 0) return false;
  write_setting("/proc/self/setgroups", "deny");
  const Descriptor socket(::socket(AF_INET, SOCK_DGRAM, 0));
  ifreq loopback{};
  std::string_view("lo").copy(loopback.ifr_name, IFNAMSIZ);
  loopback.ifr_flags = IFF_UP;
  return write_setting("/proc/self/uid_map", user) && write_setting("/proc/self/gid_map", group) &&
         ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         ::ioctl(socket.get(), SIOCSIFFLAGS, &loopback) == 0;
}

std::string summary_of(const Process& rank_0) {
  const std::string out = rank_0.out();
  const std::size_t begin = out.find('{');
  return out.substr(begin, out.find('}') - begin);
}

}  // namespace

Hook at(Place place, int rank, std::int64_t steps, const std::function<void()>& action) {
  return [=](const Moment& moment) {
    if (moment.place == place && moment.job.rank() == rank && moment.job.steps() == steps) action();
  };
}

void die() {
  ::kill(::getpid(), SIGKILL);
  hang();
}

void freeze() {
  std::raise(SIGSTOP);
}

void hang() {
  while (true) ::pause();
}

void await_file(const std::filesystem::path& path) {
  if (!eventually([&] { return exists(path); })) throw Error(path.string() + " never appeared");
}

void await_frozen(const Process& process) {
  const std::string status = fmt::format("/proc/{}/status", process.pid());
  if (!eventually([&] { return read_file(status).find("State:\tT") != std::string::npos; })) {
    throw Error("the process never froze:\n" + process.err());
  }
}

void before_each_sync(std::function<void()> action) {
  sync_hook = std::move(action);
}

void in_namespaces(const std::function<void()>& body) {
  Process fork(
      [&] {
        if (!enter_namespaces()) return kNoNamespaces;
        body();
        return 0;
      },
      {});
  const int status = fork.wait(2 * kPatience);
  LIMBER_NEEDS(status != kNoNamespaces, "user namespaces");
  EXPECT_EQ(status, 0) << fork.out() << fork.err();
}

Cluster Faults::start(int replicas, const Trainer& trainer, const Environment& environment) {
  return {replicas, directory, [&](int) { return run(trainer); }, environment};
}

Cluster Faults::start(int replicas, const LedgerOptions& options, const Environment& environment) {
  return start(replicas, [&](Job& job) { train_ledger(job, options); }, environment);
}

Process Faults::start_rank(int rank, int replicas, const Environment& environment) {
  return Process({program("ledger_trainer")}, as_rank(rank, replicas, directory, environment));
}

void Faults::train_until(std::int64_t step) {
  Cluster job = start(2, {.at = at(Place::kBackward, 1, step, die)});
  ASSERT_TRUE(job.all_exit_with(75, 1));
  ASSERT_THAT(saved_step(), testing::Optional(step));
}

std::optional<std::int64_t> Faults::saved_step() const {
  const CheckpointSurvey survey = survey_checkpoints(directory);
  return survey.newest ? std::optional(survey.newest->step) : std::nullopt;
}

std::vector<std::filesystem::path> Faults::checkpoints() const {
  std::vector<std::filesystem::path> folders;
  for (const auto& report : survey_checkpoints(directory, {.verify_all = true}).checkpoints) {
    folders.push_back(report.path);
  }
  return folders;
}

std::map<std::string, std::string> Faults::saved_files() const {
  std::map<std::string, std::string> files;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(directory / "checkpoints")) {
    files[entry.path()] = entry.is_regular_file() ? read_file(entry) : "";
  }
  return files;
}

void Faults::expect_unharmed(int replicas, LedgerOptions options, const Environment& environment) {
  options.at = LedgerOptions().at;
  const auto main = [&](int) { return run([&](Job& job) { train_ledger(job, options); }); };
  const Scratch elsewhere;
  Cluster unbroken(replicas, elsewhere.path(), main, environment);
  Cluster resumed(replicas, directory, main, environment);
  ASSERT_TRUE(unbroken.all_exit_with(0));
  ASSERT_TRUE(resumed.all_exit_with(0));
  EXPECT_THAT(resumed[0].err(), HasSubstr("resuming after step"));
  EXPECT_EQ(summary_of(resumed[0]), summary_of(unbroken[0]));
}

}  // namespace limber::test
