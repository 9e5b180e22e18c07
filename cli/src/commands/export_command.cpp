#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>

#include "commands.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/checkpoint/internal/safetensors.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "limber/checkpoint/internal/tensor_state.hpp"

namespace limber::cli {
namespace {

namespace fs = std::filesystem;

// What a TorchModel calls a parameter that its module does not have.
constexpr std::string_view kOptimizersOwn = "the optimizer's parameter ";

struct ExportOptions {
  std::string directory;
  std::string state;
  std::string output;
};

/// The checkpoint that the job would resume from.
const CheckpointReport& chosen_checkpoint(const CheckpointSurvey& survey,
                                          const std::string& directory) {
  if (!survey.refusal.empty()) throw Error(survey.refusal);
  for (const CheckpointReport& report : survey.checkpoints) {
    if (report.health == CheckpointHealth::kGood) return report;
    fmt::print(stderr, "limber: skipping the damaged checkpoint {}: {}\n", report.path.string(),
               report.problem);
  }
  throw Error(fmt::format("{} has no checkpoint", directory));
}

[[noreturn]] void refuse_unknown_state(const CheckpointReport& checkpoint,
                                       const std::string& name) {
  std::vector<std::string> others;
  for (const std::string& other : checkpoint.states) {
    if (!other.starts_with("limber.")) others.push_back(quote_name(other));
  }
  throw UsageError(fmt::format("the checkpoint of step {} has no state {}; {}", checkpoint.step,
                               quote_name(name),
                               others.empty() ? "the trainer tracked none"
                                              : fmt::format("it has {}", fmt::join(others, ", "))));
}

/// The same tensors as save_safetensors writes, so that load_safetensors takes the file.
std::vector<SavedTensor> model_tensors(const std::string& name, std::string_view bytes) {
  auto tensors = decode_tensor_state(bytes).value_or(std::vector<SavedTensor>());
  const auto is_optimizers_own = [](const SavedTensor& tensor) {
    return tensor.info.name.starts_with(kOptimizersOwn);
  };
  for (const SavedTensor& tensor : tensors) {
    if (!is_optimizers_own(tensor)) continue;
    fmt::print(stderr, "limber: leaving out {}, which is not registered in the module\n",
               quote_name(tensor.info.name));
  }
  std::erase_if(tensors, is_optimizers_own);
  if (tensors.empty()) {
    throw UsageError(
        fmt::format("state {} holds no named tensors, as a TorchModel's module and TensorViews do",
                    quote_name(name)));
  }
  return tensors;
}

void check_output(const fs::path& output, const CheckpointReport& checkpoint) {
  const std::string shown = quote_name(output.string());
  std::error_code unreachable;  // Writing will say why.
  // The rename would replace the link itself, even /dev/stdout.
  require(!fs::is_symlink(output, unreachable), "--output", shown, "not be a symbolic link");
  const fs::path inside =
      fs::relative(fs::current_path() / output, checkpoint.path.parent_path(), unreachable);
  require(inside.empty() || *inside.begin() == "..", "--output", shown,
          "lie outside the job's checkpoints");
}

void write_output(const fs::path& output, const std::vector<SavedTensor>& tensors) {
  std::vector<TensorInfo> infos(tensors.size());
  std::ranges::transform(tensors, infos.begin(), &SavedTensor::info);
  try {
    write_safetensors(output, infos, [&](std::size_t index) { return tensors[index].values; });
  } catch (const UsageError&) {
    throw;
  } catch (const Error& error) {
    throw Error(fmt::format("cannot write \"{}\": {}", output.string(), error.what()));
  }
}

int export_state(const ExportOptions& options) {
  require(is_folder(options.directory), "DIR", fmt::format("\"{}\"", options.directory),
          "be a job's directory");
  require_outside_checkpoints("DIR", options.directory);
  require(!options.output.empty(), "--output", "empty", "name a file");
  const CheckpointSurvey survey =
      survey_checkpoints(options.directory, {.only_state = options.state});
  const CheckpointReport& checkpoint = chosen_checkpoint(survey, options.directory);
  const auto& states = survey.newest.value().states;
  if (!states.contains(options.state)) refuse_unknown_state(checkpoint, options.state);

  const std::vector<SavedTensor> tensors = model_tensors(options.state, states.at(options.state));
  check_output(options.output, checkpoint);
  write_output(options.output, tensors);
  fmt::print("wrote {} tensor{} of step {} to {}\n", tensors.size(), tensors.size() == 1 ? "" : "s",
             checkpoint.step, options.output);
  return exit_code::kFinished;
}

}  // namespace

Command export_command() {
  const auto options = std::make_shared<ExportOptions>();
  return {.name = "export",
          .summary = "Write a model's tensors from a job's newest checkpoint as safetensors",
          .example = "limber export runs/a --state model --output model.safetensors",
          .arguments = {{"DIR", &options->directory, "The job directory", true},
                        {"--state", &options->state,
                         "The name that the trainer gave to TorchModel or job.track", true},
                        {"--output", &options->output, "The file to write or replace", true}},
          .run = [options] { return export_state(*options); }};
}

}  // namespace limber::cli
