#include "limber/runtime/internal/launch_status.hpp"

#include <nlohmann/json.hpp>

#include "common/environment.hpp"

namespace limber {
namespace {

using nlohmann::json;

template <class Status, class Visit>
void for_each_field(Status& status, const Visit& visit) {
  visit("step", status.step);
  visit("replicas", status.replicas);
  visit("nodes", status.nodes);
  visit("samples_per_second", status.samples_per_second);
  visit("seconds_left", status.seconds_left);
  visit("exit_code", status.exit_code);
  visit("patience_seconds", status.patience_seconds);
  visit("job_generation", status.job_generation);
}

// It restarts its workers after any code but 0.
bool torchrun_would_restart(const Variables& variables) {
  const auto most = lookup(variables, "TORCHELASTIC_MAX_RESTARTS");
  return most && most != lookup(variables, "TORCHELASTIC_RESTART_COUNT");
}

}  // namespace

std::string encode_launch_status(const LaunchStatus& status) {
  json root;
  for_each_field(status, [&](const char* key, const auto& field) {
    if (const std::optional value = field) root[key] = *value;
  });
  return root.dump();
}

std::optional<LaunchStatus> decode_launch_status(const std::string& text) {
  try {
    const json root = json::parse(text);
    LaunchStatus status;
    for_each_field(status, [&](const char* key, auto& field) {
      using Value = typename decltype(std::optional(field))::value_type;
      if (root.contains(key) && !root[key].is_null()) field = root[key].get<Value>();
    });
    return status;
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

int exit_code_after_stop_order() {
  constexpr std::string_view kName = "LIMBER_STOP_CODE";
  const Variables variables = read_environment();
  const auto text = lookup(variables, kName);
  if (!text) return torchrun_would_restart(variables) ? exit_code::kFinished : exit_code::kStopped;
  const int code = parse_number<int>(kName, *text);
  require(code >= 0 && code <= 255, kName, code, "be from 0 to 255");
  return code;
}

}  // namespace limber
