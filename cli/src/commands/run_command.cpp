#include <filesystem>
#include <memory>

#include "commands.hpp"
#include "launcher/resize_channel.hpp"
#include "launcher/supervisor.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/runtime/internal/elastic_roster.hpp"

namespace limber::cli {
namespace {

struct ResizeOptions {
  std::string directory;
  int replicas = 1;
  double timeout = RunOptions().stop_timeout;
};

void require_replicas(std::string_view field, int replicas) {
  require(replicas >= 1 && replicas <= kMaxLocalReplicas, field, replicas,
          fmt::format("be from 1 to {}", kMaxLocalReplicas));
}

void require_seconds(std::string_view field, double seconds) {
  require(seconds > 0 && seconds <= 1e9, field, seconds, "be above 0 and at most 1e9 seconds");
}

void require_directory(std::string_view field, const std::string& path) {
  require(!path.empty() && (!std::filesystem::exists(path) || std::filesystem::is_directory(path)),
          field, fmt::format("\"{}\"", path), "name a directory");
  require_outside_checkpoints(field, path);
}

void require_elastic_range(const RunOptions& options) {
  require(options.min_replicas || !options.max_replicas, "--min-replicas", "unset",
          "be given with --max-replicas");
  if (!options.min_replicas) return;
  require(*options.min_replicas >= 1 && *options.min_replicas <= options.replicas, "--min-replicas",
          *options.min_replicas, fmt::format("be from 1 to --replicas, {}", options.replicas));
  const int most = options.max_replicas.value_or(options.replicas);
  require(most >= options.replicas && most <= kMaxElasticReplicas, "--max-replicas", most,
          fmt::format("be from --replicas, {}, to {}", options.replicas, kMaxElasticReplicas));
}

int run(RunOptions options) {
  require_replicas("--replicas", options.replicas);
  require_elastic_range(options);
  require_directory("--dir", options.directory);
  require(options.max_restarts >= 0, "--max-restarts", options.max_restarts, "be at least 0");
  require(options.max_stalled_restarts >= 1, "--max-stalled-restarts", options.max_stalled_restarts,
          "be at least 1");
  require_seconds("--grace", options.grace);
  require_seconds("--stop-timeout", options.stop_timeout);
  require_seconds("--freeze-timeout", options.freeze_timeout);
  options.directory = std::filesystem::absolute(options.directory);
  return run_guarded([&](SignalInbox& signals) { return supervise(options, signals); });
}

int resize(const ResizeOptions& options) {
  require_directory("DIR", options.directory);
  require_replicas("N", options.replicas);
  require_seconds("--timeout", options.timeout);
  request_resize(options.directory, options.replicas, Seconds(options.timeout));
  fmt::print("{} now runs on {} replica{}\n", options.directory, options.replicas,
             options.replicas == 1 ? "" : "s");
  return exit_code::kFinished;
}

}  // namespace

Command run_command() {
  const auto options = std::make_shared<RunOptions>();
  return {
      .name = "run",
      .summary = "Start and supervise a job's replicas on this machine",
      .example = "limber run -n 2 --dir runs/mnist --max-restarts 10 -- ./fashion_mnist --epochs 5",
      .arguments =
          {{"-n,--replicas", &options->replicas, "How many replicas to start"},
           {"--min-replicas", &options->min_replicas,
            "Go on without a restart while this many remain"},
           {"--max-replicas", &options->max_replicas, "Let the running job grow to this many"},
           {"--dir", &options->directory, "The job directory; a job in it is resumed", true},
           {"--max-restarts", &options->max_restarts,
            "How often to restart the job, or replace a rank, after a loss or a stop from outside"},
           {"--max-stalled-restarts", &options->max_stalled_restarts,
            "Give up after this many restarts in a row that save no new step"},
           {"--grace", &options->grace, "Seconds that survivors get to save after a rank fails"},
           {"--stop-timeout", &options->stop_timeout,
            "Seconds that the job gets to finish its step and save when told to stop"},
           {"--freeze-timeout", &options->freeze_timeout,
            "Seconds after which a frozen rank is killed if no peer has noticed it"},
           {"PROGRAM", &options->command, "The trainer and its arguments, after --", true}},
      .run = [options] { return run(*options); }};
}

Command resize_command() {
  const auto options = std::make_shared<ResizeOptions>();
  return {.name = "resize",
          .summary = "Move a job that `limber run` supervises to another number of replicas",
          .example = "limber resize runs/mnist 4",
          .arguments = {{"DIR", &options->directory, "The job directory", true},
                        {"N", &options->replicas, "The new number of replicas", true},
                        {"--timeout", &options->timeout, "Seconds to wait for the new size"}},
          .run = [options] { return resize(*options); }};
}

}  // namespace limber::cli
