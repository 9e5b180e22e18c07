#include <cstdio>
#include <exception>

#include "commands/commands.hpp"
#include "limber/base/error.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/standard_streams.hpp"

int main(int argc, char** argv) {
  using namespace limber;
  try {
    open_standard_streams();
    const std::vector<cli::Command> commands = {
        cli::run_command(),     cli::status_command(), cli::stop_command(),  cli::resize_command(),
        cli::inspect_command(), cli::export_command(), cli::fit_command(),   cli::predict_command(),
        cli::plan_command(),    cli::report_command(), cli::trace_command(),
    };
    const int code = cli::dispatch(commands, LIMBER_VERSION, argc, argv);
    if (std::fflush(stdout) != 0) throw_system_error("write to standard output");
    return code;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "limber: %s\n", error.what());
    const bool usage = dynamic_cast<const UsageError*>(&error) != nullptr;
    return usage ? exit_code::kBadUsage : exit_code::kFailed;
  }
}
