#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace limber {

struct MergedTrace {
  std::string json;
  int files = 0;
  int ranks = 0;
  std::vector<std::string> notes;  ///< Files that were left out, and why.
};

/// The ranks' trace files in a folder and a few levels below it, by step.
std::vector<std::filesystem::path> find_traces(const std::filesystem::path& folder);

/// Puts every rank on the clock of the lowest. The files of one folder must be adjacent.
MergedTrace merge_traces(const std::vector<std::filesystem::path>& files);

}  // namespace limber
