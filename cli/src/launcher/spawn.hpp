#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "limber/base/internal/descriptor.hpp"

namespace limber::cli {

struct SpawnOptions {
  std::vector<std::string> command;
  /// Changes to this process's environment. No value removes the variable.
  std::map<std::string, std::optional<std::string>> environment;
  bool inherit_input = false;
};

struct Child {
  pid_t pid = 0;  ///< Also its process group.
  Descriptor out;
  Descriptor err;
};

/// Starts a program that is killed when the calling thread ends. Its output pipes do not block
/// the reader. A program that cannot be run is a UsageError.
Child spawn(const SpawnOptions& options);

}  // namespace limber::cli
