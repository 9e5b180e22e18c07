#include "processes.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/file_system.hpp"

namespace limber::cli {
namespace {

struct ProcessInfo {
  pid_t pid = 0;
  char state = 0;
  pid_t parent = 0;
  pid_t group = 0;
};

std::vector<ProcessInfo> list_processes() {
  std::vector<ProcessInfo> processes;
  for (const std::string& name : FileSystem::real().list("/proc")) {
    if (std::isdigit(static_cast<unsigned char>(name.front())) == 0) continue;
    // "pid (name) state parent group ...", where the name may hold any character.
    std::string stat;
    std::getline(std::ifstream("/proc/" + name + "/stat"), stat, '\0');
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    ProcessInfo process{.pid = std::stoi(name)};
    if (fields >> process.state >> process.parent >> process.group) processes.push_back(process);
  }
  return processes;
}

bool has_children() {
  siginfo_t info{};
  return ::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

}  // namespace

Pipe make_pipe() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0) throw_system_error("create a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

void make_non_blocking(const Descriptor& descriptor) {
  if (::fcntl(descriptor.get(), F_SETFL, O_NONBLOCK) != 0) throw_system_error("configure a pipe");
}

void adopt_orphans() {
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) throw_system_error("become a subreaper");
}

std::set<pid_t> list_children() {
  std::set<pid_t> children;
  if (!has_children()) return children;
  for (const ProcessInfo& process : list_processes()) {
    if (process.parent == ::getpid()) children.insert(process.pid);
  }
  return children;
}

bool kill_descendants(const std::set<pid_t>& spared) {
  const auto deadline = deadline_after(kDeathPatience);
  while (Clock::now() < deadline) {
    bool found = false;
    for (const pid_t child : list_children()) {
      if (spared.contains(child)) continue;
      found = true;
      // An unreaped child keeps its id, so the signal cannot reach a stranger.
      if (::waitpid(child, nullptr, WNOHANG) == 0) ::kill(child, SIGKILL);
    }
    if (!found) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

std::set<pid_t> frozen_groups() {
  std::set<pid_t> groups;
  for (const ProcessInfo& process : list_processes()) {
    if (process.state == 'T') groups.insert(process.group);
  }
  return groups;
}

}  // namespace limber::cli
