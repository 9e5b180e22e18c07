#pragma once

#include <cstdint>
#include <optional>
#include <string>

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
  };
  struct Limit {
    std::optional<std::int64_t> steps;   ///< The job finishes at this optimizer step.
    std::optional<double> seconds;       ///< This launch saves and stops before then.
    std::int64_t non_finite_steps = 20;  ///< The job fails after this many in a row.
  };
  struct Network {
    std::string interface;  ///< For traffic between nodes; empty picks one.
    bool shared_memory = true;
  };
  struct Log {
    std::string level = "info";  ///< debug, info, warning, error or off.
  };

  std::uint64_t seed = 0;  ///< Of a fresh job; a resumed one keeps its own.
  Checkpoint checkpoint;
  Timeout timeout;
  Limit limit;
  Network network;
  Log log;
};

}  // namespace limber
