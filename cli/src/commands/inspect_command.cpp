#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/runtime/internal/read_job_record.hpp"
#include "printable.hpp"

namespace limber::cli {
namespace {

using nlohmann::json;

struct InspectOptions {
  std::string directory;
  bool json = false;
  bool csv = false;
};

const char* health_name(CheckpointHealth health) {
  switch (health) {
    case CheckpointHealth::kGood:
      return "good";
    case CheckpointHealth::kDamaged:
      return "damaged";
    case CheckpointHealth::kUnreadable:
      return "unreadable";
    default:
      return "newer_format";
  }
}

std::string mean_milliseconds(double seconds, std::int64_t count) {
  return count > 0 ? fmt::format("{:.3f}", 1e3 * seconds / static_cast<double>(count)) : "-";
}

void print_checkpoints(const std::vector<CheckpointReport>& reports) {
  if (!reports.empty()) fmt::print("Checkpoints, newest first\n");
  for (const CheckpointReport& report : reports) {
    const bool good = report.health == CheckpointHealth::kGood;
    fmt::print("  {}  {}: {}\n", report.path.filename().string(), health_name(report.health),
               good ? fmt::format("{} bytes", report.bytes) : printable(report.problem));
  }
}

void print_position(const JobRecord& record) {
  fmt::print("\nPosition\n  step {}, epoch {}, {} samples, launch {}\n", record.step, record.epoch,
             record.samples, record.launches);
  if (record.finish_reason) fmt::print("  finished: {}\n", printable(*record.finish_reason));
  for (const auto& [name, loader] : record.loaders) {
    fmt::print("  loader \"{}\": sample {}{}, batch size {}\n", printable(name), loader.position,
               loader.pass_size() ? fmt::format(" of {}", *loader.pass_size()) : "",
               loader.batch_size);
  }
}

void print_profile(const ProfileTable& profile) {
  constexpr const char* kColumns = "  {:>5}  {:>8}  {:>11}  {:>11}  {:>9}  {:>11}  {:>9}  {:>9}\n";
  fmt::print("\nProfile (mean times)\n");
  if (profile.empty()) {
    fmt::print("  no step has been timed yet\n");
    return;
  }
  fmt::print(kColumns, "nodes", "replicas", "local batch", "accum steps", "accum ms", "optim steps",
             "optim ms", "sync ms");
  for (const auto& [key, row] : profile) {
    fmt::print(kColumns, key.num_nodes, key.num_replicas, key.local_bsz, row.accum_count,
               mean_milliseconds(row.accum_step_time, row.accum_count), row.optim_count,
               mean_milliseconds(row.optim_step_time, row.optim_count),
               mean_milliseconds(row.optim_sync_time, row.optim_count));
  }
}

void print_csv(const ProfileTable& profile) {
  fmt::print(
      "num_nodes,num_replicas,local_bsz,accum_count,accum_step_time,optim_count,optim_step_time,"
      "optim_sync_time,optim_update_time,data_wait_time,accum_step_time_sqr,optim_step_time_sqr\n");
  for (const auto& [key, row] : profile) {
    fmt::print("{},{},{},{},{},{},{},{},{},{},{},{}\n", key.num_nodes, key.num_replicas,
               key.local_bsz, row.accum_count, row.accum_step_time, row.optim_count,
               row.optim_step_time, row.optim_sync_time, row.optim_update_time, row.data_wait_time,
               row.accum_step_time_sqr, row.optim_step_time_sqr);
  }
}

json position_to_json(const JobRecord& record) {
  const json stored = json::parse(encode_job_record(record));
  json root;
  for (const char* key : {"step", "epoch", "samples", "progress", "seed", "launches",
                          "finish_reason", "loaders", "profile"}) {
    root[key] = stored.at(key);
  }
  // Both are in the order of the loaders' names.
  auto loader = record.loaders.begin();
  for (json& entry : root["loaders"]) {
    entry.erase("noise");
    entry["grad_sqr"] = loader->second.grad_sqr();
    entry["grad_var"] = loader->second.grad_var();
    ++loader;
  }
  return root;
}

void print_json(const std::vector<CheckpointReport>& reports,
                const std::optional<JobRecord>& record) {
  json root = position_to_json(record.value_or(JobRecord()));
  if (!record) {
    for (json& value : root) {
      if (value.is_primitive()) value = nullptr;
    }
  }
  json& checkpoints = root["checkpoints"] = json::array();
  for (const CheckpointReport& report : reports) {
    json& entry = checkpoints.emplace_back();
    entry["name"] = report.path.filename().string();
    entry["generation"] = report.generation;
    entry["step"] = report.step;
    entry["health"] = health_name(report.health);
    if (report.health == CheckpointHealth::kGood) {
      entry["bytes"] = report.bytes;
    } else {
      entry["problem"] = report.problem;
    }
  }
  fmt::print("{}\n", root.dump(2, ' ', false, json::error_handler_t::replace));
}

int inspect(const InspectOptions& options) {
  if (options.json && options.csv) throw UsageError("--json and --csv cannot be used together");
  require(is_folder(options.directory), "DIR", fmt::format("\"{}\"", options.directory),
          "be a job's directory");
  require_outside_checkpoints("DIR", options.directory);
  const CheckpointSurvey survey = survey_checkpoints(
      options.directory, {.verify_all = true, .only_state = std::string(kJobRecordState)});

  std::optional<JobRecord> record;
  std::string problem;
  try {
    record = job_record_in(survey, options.directory);
  } catch (const Error& error) {
    problem = error.what();
  }

  if (options.json) {
    print_json(survey.checkpoints, record);
  } else if (options.csv) {
    if (record) print_csv(record->profile);
  } else {
    print_checkpoints(survey.checkpoints);
    if (record) print_position(*record);
    if (record) print_profile(record->profile);
  }
  if (record) return exit_code::kFinished;
  std::fflush(stdout);  // so that the error comes last
  throw Error(printable(problem));
}

}  // namespace

Command inspect_command() {
  const auto options = std::make_shared<InspectOptions>();
  return {.name = "inspect",
          .summary = "Verify a job's checkpoints, and show its position and profile",
          .example = "limber inspect runs/mnist\nlimber inspect runs/mnist --csv > profile.csv",
          .arguments = {{"DIR", &options->directory, "The job directory", true},
                        {"--json", &options->json, "Print one JSON object"},
                        {"--csv", &options->csv, "Print only the profile table, as CSV"}},
          .run = [options] { return inspect(*options); }};
}

}  // namespace limber::cli
