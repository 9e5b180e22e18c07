#include "fit_inputs.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/runtime/internal/planning.hpp"

namespace limber::cli {
namespace {

constexpr std::size_t kMaxModelBytes = std::size_t{1} << 20;

std::string about(const std::string& path, std::string_view message) {
  return fmt::format("{}: {}", path == "-" ? "standard input" : path, message);
}

template <class Read>
auto read_file(const std::string& path, Read read) {
  try {
    if (path == "-") return read(std::cin);
    if (is_folder(path)) throw UsageError("this is a directory, but must be a file");
    std::ifstream file(path, std::ios::binary);
    if (!file) throw UsageError(std::strerror(errno));
    return read(file);
  } catch (const UsageError& error) {
    throw UsageError(about(path, error.what()));
  } catch (const Error& error) {
    throw Error(about(path, error.what()));
  }
}

}  // namespace

Timings load_timings(const std::vector<std::string>& inputs, TableOptions options,
                     std::vector<std::string>& notes) {
  Timings timings;
  std::set<std::int64_t> gradients;
  for (const std::string& input : inputs) {
    if (is_folder(input)) {
      require_outside_checkpoints("the input", input);
      const JobRecord record = read_job_record(input);
      if (record.profile.empty()) notes.push_back(about(input, "the job has timed no step yet"));
      if (record.gradient_bytes) gradients.insert(*record.gradient_bytes);
      for (const auto& [key, row] : corrected_profile(record)) merge_row(timings.profile, key, row);
      continue;
    }
    const auto read = [&](std::istream& table) {
      return read_timing_table(table, timings.profile, options);
    };
    for (const std::string& note : read_file(input, read)) notes.push_back(about(input, note));
  }
  if (timings.profile.empty()) options.groups.require_a_match();
  if (gradients.size() == 1) timings.gradient_bytes = *gradients.begin();
  if (gradients.size() > 1) {
    notes.push_back(
        fmt::format("the jobs' gradients have from {} to {} bytes, but one fit "
                    "describes one model",
                    *gradients.begin(), *gradients.rbegin()));
  }
  return timings;
}

FitOptions LinkArguments::fit_options(std::optional<std::int64_t> recorded_bytes) const {
  for (const auto& [flag, value, most] :
       {std::tuple{"--link-gbps", link_gbps, 1e6}, {"--gradient-mb", gradient_mb, 1e9}}) {
    require(!value || (*value >= 1e-6 && *value <= most), flag, value.value_or(0),
            fmt::format("be from 1e-06 to {:g}", most));
  }
  if (link_gbps && !gradient_mb && !recorded_bytes) {
    throw UsageError(
        "--link-gbps needs --gradient-mb, because no input records the gradient's size");
  }
  if (gradient_mb) recorded_bytes = std::llround(*gradient_mb * 1e6);
  return {.gradient_bytes = recorded_bytes, .link_gbps = link_gbps};
}

std::optional<int> checked_per_node(std::optional<int> replicas_per_node) {
  const int count = replicas_per_node.value_or(1);
  require(count >= 1, "--replicas-per-node", count, "be at least 1");
  return replicas_per_node;
}

std::vector<ProfileKey> load_keys(const std::string& path, std::optional<int> replicas_per_node,
                                  std::vector<std::string>& notes) {
  std::vector<std::string> own;
  auto keys = read_file(
      path, [&](std::istream& table) { return read_key_table(table, own, replicas_per_node); });
  for (const std::string& note : own) notes.push_back(about(path, note));
  return keys;
}

ThroughputModel load_model(const std::string& path) {
  return read_file(path, [](std::istream& file) {
    std::string json(kMaxModelBytes + 1, '\0');
    json.resize(file.read(json.data(), std::ssize(json)).gcount());
    if (json.find('{') == std::string::npos) {
      throw UsageError("this is not a model; limber fit --output makes one from a table");
    }
    if (json.size() > kMaxModelBytes) throw UsageError("a model file must be at most 1 MiB");
    return decode_model(json);
  });
}

void print_notes(const std::vector<std::string>& notes) {
  for (const std::string& note : notes) fmt::print(stderr, "limber: note: {}\n", note);
}

void print_gaps(const std::vector<DataGap>& gaps) {
  if (!gaps.empty()) fmt::print("\nWhat the data cannot tell, so that the model assumes it\n");
  for (const DataGap& gap : gaps) {
    fmt::print("  - {}\n    To settle it, {}.\n", gap.unknown, gap.measurement);
  }
}

}  // namespace limber::cli
