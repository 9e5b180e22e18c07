#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "limber/base/internal/time.hpp"
#include "support/scratch.hpp"

namespace limber::test {

using Arguments = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;

/// Long enough for a sanitizer build on a busy machine; only a failing test waits it out.
inline constexpr Seconds kPatience{120};

inline constexpr int kExpectationFailed = 99;

/// Polls until `condition` holds. False if it still does not after `timeout`.
[[nodiscard]] bool eventually(const std::function<bool()>& condition, Seconds timeout = kPatience);

/// The path of a program that was built beside the running test.
std::string program(std::string_view name);

/// A child in a process group of its own, which is killed with the object. It inherits the
/// environment, less every LIMBER_ variable.
class Process {
 public:
  explicit Process(const Arguments& command, const Environment& environment = {});
  /// Forks, and exits with what `main` returns, or with kExpectationFailed if an EXPECT in it
  /// fails. That fails the test too, even if the fork is killed or never awaited. The test must
  /// not have started any thread.
  Process(const std::function<int()>& main, const Environment& environment);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] pid_t pid() const { return pid_; }
  void signal(int number) const;
  [[nodiscard]] bool running();

  /// The exit code, or minus the signal that killed it. Throws if it outlasts `timeout`.
  int wait(Seconds timeout = kPatience);

  /// Waits for `text` on either stream. Throws if the child ends without printing it.
  void await_output(std::string_view text);

  [[nodiscard]] std::string out() const { return read_file(streams_ / "out"); }
  [[nodiscard]] std::string err() const { return read_file(streams_ / "err"); }

 private:
  Scratch streams_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

Outcome run_command(const Arguments& command, const Environment& environment = {});

}  // namespace limber::test
