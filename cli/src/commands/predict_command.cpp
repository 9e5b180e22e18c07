#include <fmt/format.h>

#include <memory>

#include "commands.hpp"
#include "inputs/fit_inputs.hpp"
#include "limber/base/error.hpp"

namespace limber::cli {
namespace {

struct PredictArguments {
  std::string model;
  std::string configs;
  std::optional<int> replicas_per_node;
};

int predict(const PredictArguments& arguments) {
  const ThroughputModel model = load_model(arguments.model);
  std::vector<std::string> notes;
  const std::vector<ProfileKey> keys =
      load_keys(arguments.configs, checked_per_node(arguments.replicas_per_node), notes);
  print_notes(notes);
  fmt::print("num_nodes,num_replicas,local_bsz,step_time,low,high\n");
  for (const auto& [nodes, replicas, local_bsz] : keys) {
    const TimeInterval interval = model.optim_step_interval({nodes, replicas}, local_bsz);
    fmt::print("{},{},{},{:.6g},{:.6g},{:.6g}\n", nodes, replicas, local_bsz,
               model.optim_step_time({nodes, replicas}, local_bsz), interval.low, interval.high);
  }
  return exit_code::kFinished;
}

}  // namespace

Command predict_command() {
  const auto arguments = std::make_shared<PredictArguments>();
  return {.name = "predict",
          .summary = "Print a model's step times in seconds, with 90% intervals, as CSV",
          .example = "limber predict model.json configs.csv",
          .arguments = {{"MODEL", &arguments->model, "A model file from limber fit", true},
                        {"CONFIGS", &arguments->configs,
                         "A table with the columns num_nodes, num_replicas and local_bsz (- for "
                         "standard input)",
                         true},
                        {"--replicas-per-node", &arguments->replicas_per_node,
                         "What a node holds, for a table that counts no nodes (default: all)"}},
          .run = [arguments] { return predict(*arguments); }};
}

}  // namespace limber::cli
