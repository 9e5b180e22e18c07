#pragma once

#include <stdexcept>

namespace limber {

/// The base of Limber's errors. The message names the rank, file, field or value at fault.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad usage, options or input: running again unchanged will not help.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// The exit codes of a trainer and of the `limber` command.
namespace exit_code {
inline constexpr int kFinished = 0;
inline constexpr int kFailed = 1;
inline constexpr int kBadUsage = 2;
inline constexpr int kRestart = 75;   ///< A peer was lost; a restart will help.
inline constexpr int kStopped = 143;  ///< Stopped on request, with a checkpoint committed.
}  // namespace exit_code

}  // namespace limber
