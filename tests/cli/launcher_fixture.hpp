#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <csignal>
#include <sstream>

#include "limber/base/error.hpp"
#include "support/process.hpp"

namespace limber::test {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

inline std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

inline int count_of(const std::string& text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

/// The value of a line of /proc/PID/status, or nothing if there is no such process.
inline std::string process_status(pid_t pid, const std::string& field) {
  try {
    for (const std::string& line : lines_of(read_file(fmt::format("/proc/{}/status", pid)))) {
      if (line.starts_with(field + ":\t")) return line.substr(field.size() + 2);
    }
    return "";
  } catch (const Error&) {
    return "";
  }
}

inline bool alive(pid_t pid) {
  const std::string state = process_status(pid, "State");
  return !state.empty() && state[0] != 'Z' && state[0] != 'X';
}

class Launcher : public testing::Test {
 protected:
  /// `limber run` of a shell script, in which $0 is the fake rank.
  Arguments run(int replicas, const std::string& script, const Arguments& options = {}) {
    Arguments command = {program("limber"),        "run",   "-n",
                         std::to_string(replicas), "--dir", job.path()};
    command.insert(command.end(), options.begin(), options.end());
    command.insert(command.end(), {"--", "sh", "-c", script, program("fake_rank")});
    return command;
  }

  /// `command` as "$@" of a bash script.
  static Arguments in_shell(const std::string& script, const Arguments& command) {
    Arguments wrapped = {"bash", "-c", script, "bash"};
    wrapped.insert(wrapped.end(), command.begin(), command.end());
    return wrapped;
  }

  /// Waits for the file in which a process gives its id, and removes it for the next launch.
  pid_t await_pid(const std::string& name) {
    if (!eventually([&] { return !read_file(job / name).empty(); })) throw Error("no " + name);
    const pid_t pid = std::stoi(read_file(job / name));
    std::filesystem::remove(job / name);
    return pid;
  }

  std::vector<pid_t> await_ranks(int replicas) {
    std::vector<pid_t> pids(replicas);
    for (int rank = 0; rank < replicas; ++rank) pids[rank] = await_pid(fmt::format("pid{}", rank));
    return pids;
  }

  std::string saved(int rank) { return read_file(job / fmt::format("saved{}", rank)); }
  void hold_saves() { write_file(job / "slow", ""); }
  void release_saves() { std::filesystem::remove(job / "slow"); }

  static constexpr const char* kFakeRank = "exec \"$0\"";
  Scratch job;
};

}  // namespace limber::test
