#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace limber::cli {

struct Argument {
  /// "-n,--replicas" for an option, "DIR" for a positional argument.
  std::string name;
  /// Where the value goes. A bool makes a flag, and a list of numbers is separated by commas.
  /// The help shows a plain value's initial contents as the default.
  std::variant<bool*, int*, std::int64_t*, double*, std::string*, std::optional<int>*,
               std::optional<std::int64_t>*, std::optional<double>*, std::optional<std::string>*,
               std::vector<int>*, std::vector<std::string>*>
      target;
  std::string help;
  bool required = false;
};

/// A subcommand, described without CLI11 so that only one file compiles it. To add one, write a
/// function that returns it and list that function in main.cpp.
struct Command {
  std::string name;
  std::string summary;
  std::string example;  ///< One or more command lines, shown at the end of the help.
  std::vector<Argument> arguments;
  /// Returns the exit code, and owns what the arguments point to. A UsageError exits 2, and any
  /// other exception 1.
  std::function<int()> run;
};

/// Parses the command line and runs the command that it names.
int dispatch(const std::vector<Command>& commands, const std::string& version, int argc,
             char** argv);

}  // namespace limber::cli
