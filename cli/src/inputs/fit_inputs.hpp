#pragma once

#include <optional>
#include <string>
#include <vector>

#include "limber/fit/fit.hpp"
#include "limber/metrics/profile.hpp"
#include "tables/timing_table.hpp"

namespace limber::cli {

// A file named "-" is standard input. Errors and notes start with the file's name.

struct Timings {
  ProfileTable profile;
  std::optional<std::int64_t> gradient_bytes;  ///< If the jobs among the inputs agree on it.
};

/// The merged timings of job directories and tables. A job's are its corrected_profile.
Timings load_timings(const std::vector<std::string>& inputs, TableOptions options,
                     std::vector<std::string>& notes);

std::vector<ProfileKey> load_keys(const std::string& path, std::optional<int> replicas_per_node,
                                  std::vector<std::string>& notes);

/// What a user knows of the network, as --link-gbps and --gradient-mb.
struct LinkArguments {
  std::optional<double> link_gbps;
  std::optional<double> gradient_mb;

  /// Checks them. `recorded_bytes` is a job's own gradient.
  [[nodiscard]] FitOptions fit_options(std::optional<std::int64_t> recorded_bytes) const;
};

inline constexpr const char* kLinkHelp =
    "The speed between two nodes in Gbit/s, best as measured; used until a row spans nodes";
inline constexpr const char* kGradientHelp =
    "The gradient's size in MB, for --link-gbps (default: what a job directory records)";

/// Throws unless --replicas-per-node is unset or at least 1.
std::optional<int> checked_per_node(std::optional<int> replicas_per_node);

ThroughputModel load_model(const std::string& path);

/// Prints notes on standard error, where they stay out of a program's input.
void print_notes(const std::vector<std::string>& notes);

/// Prints what the inputs cannot tell, if anything, after a blank line.
void print_gaps(const std::vector<DataGap>& gaps);

}  // namespace limber::cli
