#pragma once

#include <string>
#include <vector>

#include "limber/fit/fit.hpp"
#include "limber/metrics/profile.hpp"

namespace limber::cli {

// A file named "-" is standard input. Errors and notes start with the file's name.

/// The merged timings of job directories and tables.
ProfileTable load_profile(const std::vector<std::string>& inputs, std::vector<std::string>& notes);

std::vector<ProfileKey> load_keys(const std::string& path, std::vector<std::string>& notes);

ThroughputModel load_model(const std::string& path);

/// Prints notes on standard error, where they stay out of a program's input.
void print_notes(const std::vector<std::string>& notes);

/// Prints what the inputs cannot tell, if anything, after a blank line.
void print_gaps(const std::vector<DataGap>& gaps);

}  // namespace limber::cli
