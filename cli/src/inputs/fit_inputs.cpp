#include "fit_inputs.hpp"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "tables/timing_table.hpp"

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

ProfileTable load_profile(const std::vector<std::string>& inputs, std::vector<std::string>& notes) {
  ProfileTable profile;
  for (const std::string& input : inputs) {
    if (is_folder(input)) {
      require_outside_checkpoints("the input", input);
      const JobRecord record = read_job_record(input);
      if (record.profile.empty()) notes.push_back(about(input, "the job has timed no step yet"));
      for (const auto& [key, row] : record.profile) merge_row(profile, key, row);
      continue;
    }
    const auto read = [&](std::istream& table) { return read_timing_table(table, profile); };
    for (const std::string& note : read_file(input, read)) notes.push_back(about(input, note));
  }
  return profile;
}

std::vector<ProfileKey> load_keys(const std::string& path, std::vector<std::string>& notes) {
  std::vector<std::string> own;
  auto keys = read_file(path, [&](std::istream& table) { return read_key_table(table, own); });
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
