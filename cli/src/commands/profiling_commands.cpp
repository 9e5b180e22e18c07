#include "commands.hpp"

#include <unistd.h>

#include <fstream>
#include <memory>

#include "inputs/fit_inputs.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/metrics/internal/trace_merge.hpp"
#include "printable.hpp"
#include "report/report_page.hpp"

namespace limber::cli {
namespace {

namespace fs = std::filesystem;

struct Options {
  std::string action;
  std::string directory;
  std::vector<std::string> directories;
  std::optional<std::string> output;
};

// Replaces a regular file atomically, and writes through anything else, such as /dev/stdout.
void write_output(const fs::path& path, std::string_view contents) {
  require(!path.empty(), "--output", "empty", "name a file");
  std::error_code unreadable;  // writing reports the cause
  const fs::file_status status = fs::symlink_status(path, unreadable);
  if (!fs::exists(status) || fs::is_regular_file(status)) {
    replace_file(path, contents, {.durable = false});
    return;
  }
  std::ofstream file(path, std::ios::binary);
  if (!(file << contents << std::flush)) throw_system_error("write " + path.string());
}

// The current folder stands in for a job directory that is read-only.
fs::path default_output(const fs::path& directory, const std::string& name) {
  if (::access(directory.c_str(), W_OK) == 0) return directory / name;
  if (::access(".", W_OK) != 0) {
    throw Error(fmt::format(
        "neither {} nor the current folder is writable; name another place with --output FILE",
        printable(directory.string())));
  }
  return fs::current_path() / (fs::canonical(directory).filename().string() + "-" + name);
}

fs::path checked_directory(const std::string& directory, std::string_view rule) {
  require(is_folder(directory), "DIR", fmt::format("\"{}\"", directory), rule);
  require_outside_checkpoints("DIR", directory);
  return directory;
}

int merge(const Options& options) {
  require(options.action == "merge", "ACTION", fmt::format("\"{}\"", options.action), "be merge");
  const fs::path directory =
      checked_directory(options.directory, "be a job's directory or hold its traces");
  const std::vector<fs::path> files = find_traces(directory);
  if (files.empty()) {
    throw Error(fmt::format(
        "there are no traces in {}. To turn them on, run the job with LIMBER_TRACE_EVERY=100, or "
        "with LIMBER_TRACE_START_STEP and LIMBER_TRACE_END_STEP. If trace.dir is set, give that "
        "folder",
        directory.string()));
  }
  const MergedTrace merged = merge_traces(files);
  print_notes(merged.notes);
  if (merged.files == 0) throw Error(fmt::format("no trace in {} can be read", directory.string()));

  // Inside a step's folder, other tools would take the result for rank 0's trace.
  const bool one_step = fs::equivalent(files.front().parent_path(), directory);
  const fs::path output = options.output ? fs::path(*options.output)
                          : one_step ? fs::path(fs::canonical(directory).string() + ".merged.json")
                                     : default_output(directory, "merged.json");
  write_output(output, merged.json);
  fmt::print(output == "/dev/stdout" ? stderr : stdout,
             "merged {} trace{} of {} rank{} into {}; open it at https://ui.perfetto.dev\n",
             merged.files, merged.files == 1 ? "" : "s", merged.ranks, merged.ranks == 1 ? "" : "s",
             output.string());
  return exit_code::kFinished;
}

int report(const Options& options) {
  std::vector<fs::path> directories;
  directories.reserve(options.directories.size());
  for (const std::string& directory : options.directories) {
    directories.push_back(checked_directory(directory, "be a job's directory"));
  }
  const bool compares = directories.size() > 1;
  const fs::path output = options.output ? fs::path(*options.output)
                          : compares     ? "comparison.html"
                                         : default_output(directories[0], "report.html");
  const std::vector<ReportData> runs = gather_reports(directories);
  write_output(output, compares ? render_comparison(runs) : render_report(runs[0]));
  std::FILE* const messages = output == "/dev/stdout" ? stderr : stdout;
  for (const ReportData& run : runs) {
    fmt::print(messages, "{}{}\n", compares ? printable(run.name) + ": " : "",
               describe_bottleneck(run));
  }
  fmt::print(messages, "wrote {}\n", printable(output.string()));
  return exit_code::kFinished;
}

}  // namespace

Command trace_command() {
  const auto options = std::make_shared<Options>();
  return {
      .name = "trace",
      .summary = "Join the ranks' traces on one timeline, for Perfetto",
      .example = "limber trace merge runs/mnist\nlimber trace merge runs/mnist/traces/step_100",
      .arguments = {{"ACTION", &options->action, "merge", true},
                    {"DIR", &options->directory, "The job directory, or a folder of traces", true},
                    {"-o,--output", &options->output,
                     "The file to write; default DIR/merged.json"}},
      .run = [options] { return merge(*options); }};
}

Command report_command() {
  const auto options = std::make_shared<Options>();
  return {
      .name = "report",
      .summary = "Write a job's curves, times and predictions as one HTML page, or compare jobs",
      .example = "limber report runs/mnist\nlimber report runs/a runs/b -o sweep.html",
      .arguments = {{"DIR", &options->directories, "The job directory, or several to compare",
                     true},
                    {"-o,--output", &options->output,
                     "The file to write; default DIR/report.html, or comparison.html for several"}},
      .run = [options] { return report(*options); }};
}

}  // namespace limber::cli
