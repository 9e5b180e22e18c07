#include "elastic/program_identity.hpp"

#include <fmt/format.h>

#include <fstream>
#include <limits>
#include <vector>

#include "launch/settings_reader.hpp"
#include "limber/checkpoint/internal/checksum.hpp"

namespace limber {
namespace {

std::string hash_of_rest(std::istream& file) {
  Checksum checksum;
  std::vector<char> piece(std::size_t{1} << 16);
  while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
    checksum.add({piece.data(), static_cast<std::size_t>(file.gcount())});
  }
  return fmt::format("{:x}", checksum.value());
}

}  // namespace

std::map<std::string, std::string> identify_program(const Settings& settings) {
  std::ifstream executable("/proc/self/exe", std::ios::binary);
  std::ifstream arguments("/proc/self/cmdline", std::ios::binary);
  arguments.ignore(std::numeric_limits<std::streamsize>::max(), '\0');  // its own path may differ
  std::map<std::string, std::string> identity{{"executable", hash_of_rest(executable)},
                                              {"arguments", hash_of_rest(arguments)}};
  for (const auto& [key, value] : describe_settings(settings)) {
    // The job's bounds are its first launch's, and these others suit a machine, not the job.
    if (key.starts_with("elastic.") || key.starts_with("log.") || key == "network.interface") {
      continue;
    }
    identity["setting " + key] = fmt::format("{:x}", checksum_of(value));
  }
  return identity;
}

}  // namespace limber
