#include "launch/launch_reader.hpp"

#include <algorithm>
#include <array>

namespace limber {
namespace {

constexpr int kMaxReplicas = 16384;

// A launch id is equal on all ranks of a launch, and differs from that of the launch before.
// Where a launcher has no such thing it is empty.

std::string no_id(const Variables& /*variables*/) {
  return "";
}

// Each node's agent counts restarts for itself, and the default run id is the same every time.
std::string torchrun_id(const Variables& variables) {
  const std::string run = lookup(variables, "TORCHELASTIC_RUN_ID").value_or("none");
  if (run == "none" || lookup(variables, "GROUP_WORLD_SIZE") != "1") return "";
  return fmt::format("torchrun {} {}", run,
                     lookup(variables, "TORCHELASTIC_RESTART_COUNT").value_or("0"));
}

std::string open_mpi_id(const Variables& variables) {
  const auto job = lookup(variables, "PMIX_NAMESPACE");
  return job ? "mpirun " + *job : "";
}

std::string slurm_id(const Variables& variables) {
  const auto job = lookup(variables, "SLURM_JOB_ID");
  const auto step = lookup(variables, "SLURM_STEP_ID");
  if (!job || !step) return "";
  return fmt::format("srun {}.{} {}", *job, *step,
                     lookup(variables, "SLURM_RESTART_COUNT").value_or("0"));
}

// PMI_JOBID comes from `srun --mpi=pmi2`. Hydra's own ranks need not all be in one Slurm step.
std::string pmi_id(const Variables& variables) {
  return variables.contains("PMI_JOBID") ? slurm_id(variables) : "";
}

std::string adaptdl_id(const Variables& variables) {
  const auto job = lookup(variables, "ADAPTDL_JOB_ID");
  const auto group = lookup(variables, "ADAPTDL_NUM_RESTARTS");
  return job && group ? fmt::format("adaptdl {} {}", *job, *group) : "";
}

struct Launcher {
  std::string_view rank;
  std::string_view size;  // empty if it does not say
  std::string_view sign;  // what else it sets, where `rank` alone proves nothing
  std::string (*launch_id)(const Variables&) = no_id;
};

// A process also inherits the variables of the launchers around its own, so the innermost is first.
constexpr std::array kLaunchers{
    Launcher{"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", torchrun_id},
    Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "", open_mpi_id},
    Launcher{"PMI_RANK", "PMI_SIZE", "", pmi_id},
    Launcher{"PMI_ID", "", "PMI_PORT"},
    Launcher{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", slurm_id},
    Launcher{"ADAPTDL_REPLICA_RANK", "ADAPTDL_NUM_REPLICAS", "", adaptdl_id},
    Launcher{"RANK", "WORLD_SIZE", "WORLD_SIZE"},
    Launcher{"JOB_COMPLETION_INDEX"}};
constexpr Launcher kByHand{"LIMBER_RANK"};

const Launcher& innermost_launcher(const Variables& variables) {
  const auto* const found = std::ranges::find_if(kLaunchers, [&](const Launcher& launcher) {
    return variables.contains(launcher.rank) &&
           (launcher.sign.empty() || variables.contains(launcher.sign));
  });
  return found == kLaunchers.end() ? kByHand : *found;
}

void read_place(const Variables& variables, bool elastic, GroupOptions& launch) {
  const Launcher& launcher = innermost_launcher(variables);
  const Launcher& ranker = variables.contains(kByHand.rank) ? kByHand : launcher;
  const auto launcher_size = lookup(variables, launcher.size);
  const std::string_view size_name =
      launcher_size && !variables.contains("LIMBER_REPLICAS") ? launcher.size : "LIMBER_REPLICAS";
  const auto size = lookup(variables, size_name);
  const auto rank = lookup(variables, ranker.rank);
  launch.size = parse_number<int>(size_name, size.value_or("1"));
  launch.rank = parse_number<int>(ranker.rank, rank.value_or("0"));

  if (&ranker != &kByHand) {
    require(size.has_value(), size_name, "unset", fmt::format("be set when {} is", ranker.rank));
    require(!launcher_size || parse_number<int>(launcher.size, *launcher_size) == launch.size,
            size_name, launch.size,
            fmt::format("be unset or equal {} ({})", launcher.size, launcher_size.value_or("")));
  }
  require(launch.size >= 1 && launch.size <= kMaxReplicas, size_name, launch.size,
          fmt::format("be from 1 to {}", kMaxReplicas));
  require(rank || launch.size == 1, ranker.rank, "unset", "be set when there are several replicas");
  require(launch.rank >= 0 && (launch.rank < launch.size || elastic), ranker.rank, launch.rank,
          fmt::format("be at least 0 and below {} ({})", size_name, launch.size));
  launch.launch_id = lookup(variables, "LIMBER_LAUNCH_ID").value_or(ranker.launch_id(variables));
}

std::uint16_t parse_port(std::string_view field, std::string_view text) {
  const int port = parse_number<int>(field, text);
  require(port >= 1 && port <= 65535, field, port, "be from 1 to 65535");
  return static_cast<std::uint16_t>(port);
}

Coordinator parse_coordinator(const std::string& text, const Variables& variables) {
  const std::size_t colon = text.rfind(':');
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  require(colon != std::string::npos && !host.empty(), "LIMBER_COORDINATOR", text, "be host:port");
  Coordinator coordinator{
      .host = host,
      .port = parse_port("the port of LIMBER_COORDINATOR", text.substr(colon + 1)),
      .token = lookup(variables, "LIMBER_TOKEN").value_or("")};
  require(!coordinator.token.empty(), "LIMBER_TOKEN", "unset", "be set with LIMBER_COORDINATOR");
  return coordinator;
}

std::optional<Coordinator> adaptdl_coordinator(const Variables& variables) {
  const auto host = lookup(variables, "ADAPTDL_MASTER_ADDR");
  if (!host && !variables.contains("ADAPTDL_SUPERVISOR_URL")) return std::nullopt;
  return Coordinator{.host = host.value_or(""),
                     .port = parse_port("ADAPTDL_MASTER_PORT",
                                        lookup(variables, "ADAPTDL_MASTER_PORT").value_or("0")),
                     .token = lookup(variables, "LIMBER_TOKEN").value_or("")};
}

}  // namespace

bool has_several_agents(const Variables& variables) {
  return variables.contains("TORCHELASTIC_RUN_ID") &&
         lookup(variables, "GROUP_WORLD_SIZE").value_or("1") != "1";
}

GroupOptions read_launch(const Variables& variables, bool elastic) {
  GroupOptions launch;
  read_place(variables, elastic, launch);
  for (const std::string_view name : {"LIMBER_DIR", "ADAPTDL_CHECKPOINT_PATH"}) {
    const auto directory = lookup(variables, name);
    if (directory && launch.directory.empty()) {
      launch.directory = std::filesystem::absolute(*directory);
    }
  }
  if (const auto coordinator = lookup(variables, "LIMBER_COORDINATOR")) {
    launch.coordinator = parse_coordinator(*coordinator, variables);
  } else if (launch.size > 1 && launch.directory.empty()) {
    launch.coordinator = adaptdl_coordinator(variables);
    require(launch.coordinator.has_value(), "LIMBER_DIR", "unset",
            fmt::format("be set so that {} replicas can find each other", launch.size));
  }
  return launch;
}

}  // namespace limber
