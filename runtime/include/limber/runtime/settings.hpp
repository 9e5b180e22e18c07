#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace limber {

/// What an operator may change without recompiling. The field `a.b` is also the key `a.b` of the
/// TOML file named by LIMBER_CONFIG, and the variable LIMBER_A_B. The environment beats the file,
/// which beats the code. Times are in seconds.
struct Settings {
  struct Checkpoint {
    double every_seconds = 300;    ///< 0 turns it off.
    std::int64_t every_steps = 0;  ///< 0 turns it off.
    std::int64_t keep = 3;
  };
  struct Timeout {
    double start = 300;        ///< For all ranks to join.
    double heartbeat = 30;     ///< Of silence, after which a rank counts as frozen.
    double collective = 1800;  ///< For a living rank to reach a collective.
    double save = 1200;        ///< For the disk to take a checkpoint.
  };
  struct Limit {
    std::optional<std::int64_t> steps;   ///< The job finishes at this optimizer step.
    std::optional<double> seconds;       ///< This launch saves and stops before then.
    std::int64_t non_finite_steps = 20;  ///< The job fails after this many in a row.
  };
  struct Network {
    std::string interface;  ///< For traffic between nodes; empty picks one.
    bool shared_memory = true;
    std::string wire = "float32";  ///< Or bfloat16, for gradients between nodes.
  };
  struct Log {
    std::string level = "info";    ///< debug, info, warning, error or off.
    double progress_seconds = 30;  ///< Between progress lines in a log; 0 turns all progress off.
  };
  struct Trace {
    std::int64_t every = 0;   ///< Traces the steps up to each multiple of this; 0 turns it off.
    std::int64_t active = 1;  ///< How many steps that is.
    std::optional<std::int64_t> start_step;  ///< With end_step, one inclusive window.
    std::optional<std::int64_t> end_step;
    std::vector<std::int64_t> ranks;  ///< Empty means all.
    std::string dir = "traces";       ///< Relative to the job directory.
    bool nsight = false;              ///< Windows start and stop an attached Nsight Systems.
  };
  /// A snapshot follows each step of a schedule like that of Trace.
  struct Memory {
    std::int64_t every = 0;
    std::int64_t active = 1;
    std::optional<std::int64_t> start_step;
    std::optional<std::int64_t> end_step;
    bool all_ranks = false;  ///< Else only rank 0.
    std::string dir = "memory";
  };
  struct Metrics {
    double every_seconds = 5;      ///< Between points, which are closer early in a launch.
    std::int64_t every_steps = 0;  ///< If above 0, points fall on its multiples instead.
    bool tensorboard = true;
  };
  struct Check {
    std::string divergence = "warn";  ///< If tracked state differs between ranks; or error, or off.
  };
  struct Elastic {
    /// Lets ranks come and go without a restart, by calling the trainer again in each process.
    std::optional<std::int64_t> min_replicas;
    std::optional<std::int64_t> max_replicas;  ///< The launch's size unless it is set.
  };
  /// Ignored once the job has a checkpoint of its own.
  struct Init {
    std::string from;                 ///< Another job's directory, or one checkpoint.
    std::vector<std::string> states;  ///< To take from there; empty means all.
  };

  std::uint64_t seed = 0;  ///< Of a fresh job; a resumed one keeps its own.
  Checkpoint checkpoint;
  Timeout timeout;
  Limit limit;
  Network network;
  Log log;
  Trace trace;
  Memory memory;
  Metrics metrics;
  Check check;
  Elastic elastic;
  Init init;
};

}  // namespace limber
