#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "inputs/fit_inputs.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/fit/fit.hpp"
#include "report/fit_page.hpp"

namespace limber::cli {
namespace {

using nlohmann::json;

struct FitArguments {
  std::vector<std::string> inputs;
  std::optional<std::string> output;
  std::optional<std::string> report;
  std::string model = "default";
  std::vector<std::string> where;
  std::vector<std::string> ignored_columns;
  std::optional<int> replicas_per_node;
  LinkArguments link;
  bool json = false;
};

void print_terms(const ThroughputModel& model) {
  for (const ModelTerm& term : model.terms()) {
    fmt::print("  {:<18} {:>10.4g} {:<9}  {}\n", term.name, term.value, term.unit, term.meaning);
  }
}

void print_errors(const FitResult& fit) {
  fmt::print("\nMean error of the step time\n  {:5.1f}% on the fitted rows\n",
             100 * fit.mean_error);
  if (fit.left_out) {
    fmt::print("  {:5.1f}% on {} left out of the fit; {:.0f}% were inside their 90% interval\n",
               100 * fit.left_out->mean_error,
               fit.left_out->whole_allocations ? "whole allocations" : "rows",
               100 * fit.left_out->coverage);
  } else {
    fmt::print("  Rows cannot be left out of the fit to check it: that takes at least 3.\n");
  }
  fmt::print("\nWorst rows\n  nodes  replicas  local batch  measured s  predicted s     error\n");
  for (const auto& [key, measured, predicted] : fit.worst_rows) {
    fmt::print("  {:>5}  {:>8}  {:>11}  {:>10.4g}  {:>11.4g}  {:>+7.1f}%\n", key.num_nodes,
               key.num_replicas, key.local_bsz, measured, predicted,
               100 * (predicted / measured - 1));
  }
}

void print_fit(const FitResult& fit) {
  const bool pollux = fit.model.kind() == ModelKind::kPollux;
  fmt::print("{} model, fitted on {} row{}\n", pollux ? "Pollux's" : "The default", fit.rows_used,
             fit.rows_used == 1 ? "" : "s");
  print_terms(fit.model);
  if (!pollux) {
    fmt::print("\nPollux's model of the same rows\n");
    print_terms(ThroughputModel(fit.model.pollux()));
  }
  print_errors(fit);
  print_gaps(fit.gaps);
}

json fit_to_json(const FitResult& fit, const std::vector<std::string>& notes) {
  const json model = json::parse(encode_model(fit.model));
  json root{{"kind", model["kind"]},
            {"pollux", model["pollux"]},
            {"rows_used", fit.rows_used},
            {"mean_error", fit.mean_error},
            {"left_out", nullptr},
            {"gaps", json::array()},
            {"notes", notes}};
  for (const ModelTerm& term : fit.model.terms()) {
    root["terms"].push_back({{"name", term.name},
                             {"value", term.value},
                             {"unit", term.unit},
                             {"meaning", term.meaning}});
  }
  if (fit.left_out) {
    root["left_out"] = {{"mean_error", fit.left_out->mean_error},
                        {"coverage", fit.left_out->coverage},
                        {"whole_allocations", fit.left_out->whole_allocations}};
  }
  for (const PredictedRow& row : fit.worst_rows) {
    root["worst_rows"].push_back({{"num_nodes", row.key.num_nodes},
                                  {"num_replicas", row.key.num_replicas},
                                  {"local_bsz", row.key.local_bsz},
                                  {"measured", row.measured},
                                  {"predicted", row.predicted}});
  }
  for (const DataGap& gap : fit.gaps) {
    root["gaps"].push_back({{"unknown", gap.unknown}, {"measurement", gap.measurement}});
  }
  return root;
}

// The file replaces what is at that path, which must not cost anyone their timings or a device.
void check_output(std::string_view flag, const std::string& output,
                  const std::vector<std::string>& inputs) {
  std::error_code absent;
  const auto status = std::filesystem::status(output, absent);
  const std::string shown = fmt::format("\"{}\"", output);
  require(!output.empty() && (!exists(status) || is_regular_file(status)), flag, shown,
          "be a regular file");
  const auto is_output = [&](const std::string& input) {
    return std::filesystem::equivalent(input, output, absent);
  };
  require(std::ranges::none_of(inputs, is_output), flag, shown, "not be one of the inputs");
}

// Through any symbolic link, which a rename onto it would replace.
std::filesystem::path resolved(const std::string& path) {
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
}

std::string short_name(const std::string& input) {
  if (input == "-") return "standard input";
  return (std::filesystem::absolute(input) / "").lexically_normal().parent_path().filename();
}

int fit(const FitArguments& arguments) {
  require(arguments.model == "default" || arguments.model == "pollux", "--model",
          fmt::format("\"{}\"", arguments.model), "be default or pollux");
  if (arguments.output) check_output("--output", *arguments.output, arguments.inputs);
  if (arguments.report) check_output("--report", *arguments.report, arguments.inputs);
  if (arguments.output && arguments.report) {
    require(resolved(*arguments.output) != resolved(*arguments.report), "--report",
            fmt::format("\"{}\"", *arguments.report), "differ from --output");
  }
  std::vector<std::string> notes;
  const Timings timings = load_timings(
      arguments.inputs,
      {{arguments.where, arguments.ignored_columns}, checked_per_node(arguments.replicas_per_node)},
      notes);
  FitOptions options = arguments.link.fit_options(timings.gradient_bytes);
  options.kind = arguments.model == "pollux" ? ModelKind::kPollux : ModelKind::kDefault;
  options.report_left_out = true;
  const FitResult result = fit_model(timings.profile, options);
  notes.insert(notes.end(), result.notes.begin(), result.notes.end());
  if (arguments.output) replace_file(resolved(*arguments.output), encode_model(result.model));
  if (arguments.report) {
    std::vector<std::string> names;
    names.reserve(arguments.inputs.size());
    for (const std::string& input : arguments.inputs) {
      names.push_back(short_name(input));
    }
    const std::string title = fmt::format("Step times of {}", fmt::join(names, ", "));
    replace_file(resolved(*arguments.report), render_fit(title, timings.profile, result, notes));
  }

  if (arguments.json) {
    fmt::print("{}\n",
               fit_to_json(result, notes).dump(2, ' ', false, json::error_handler_t::replace));
  } else {
    print_notes(notes);
    print_fit(result);
  }
  return exit_code::kFinished;
}

}  // namespace

Command fit_command() {
  const auto arguments = std::make_shared<FitArguments>();
  return {
      .name = "fit",
      .summary = "Fit a model of step time to jobs or to tables of timings",
      .example =
          "limber fit runs/mnist --output model.json\n"
          "limber fit timings.csv --where gpu=A100 --link-gbps 25 --gradient-mb 440\n"
          "limber fit timings.csv more.tsv --model pollux --json",
      .arguments = {{"INPUT", &arguments->inputs,
                     "Job directories, or tables with the columns num_nodes, num_replicas, "
                     "local_bsz, step_time and optionally sync_time (- for standard input)",
                     true},
                    {"-o,--output", &arguments->output, "Write the model to this JSON file"},
                    {"--report", &arguments->report,
                     "Draw the timings, the fit and its intervals in this HTML file"},
                    {"--model", &arguments->model,
                     "default, or pollux for the seven published parameters"},
                    {"--where", &arguments->where,
                     "Keep a table's rows with COLUMN=VALUE, such as gpu=A100; may be repeated"},
                    {"--ignore-column", &arguments->ignored_columns,
                     "Average over this column, though it tells groups apart; may be repeated"},
                    {"--replicas-per-node", &arguments->replicas_per_node,
                     "What a node holds, for a table that counts no nodes (default: all)"},
                    {"--link-gbps", &arguments->link.link_gbps, kLinkHelp},
                    {"--gradient-mb", &arguments->link.gradient_mb, kGradientHelp},
                    {"--json", &arguments->json, "Print one JSON object"}},
      .run = [arguments] { return fit(*arguments); }};
}

}  // namespace limber::cli
