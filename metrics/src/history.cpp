#include "limber/metrics/internal/history.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <limits>

#include "json_text.hpp"
#include "limber/base/internal/file_system.hpp"
#include "limber/base/internal/fresh_look.hpp"

namespace limber {
namespace {

using nlohmann::json;

constexpr std::string_view kPrefix = "launch-";
constexpr std::string_view kSuffix = ".jsonl";

// JSON spells what is not finite as null.
double number_in(const json& value) {
  return value.is_null() ? std::numeric_limits<double>::quiet_NaN() : value.get<double>();
}

Point point_from(const json& line) {
  Point point{.time = line.at("time"), .step = line.at("step")};
  for (const auto& [name, value] : line.at("values").items()) point.values[name] = number_in(value);
  for (const auto& [name, scalar] : line.at("scalars").items()) {
    point.scalars[name] = {scalar.at("step"), number_in(scalar.at("value"))};
  }
  for (std::size_t i = 0; i < kActivityKeys.size(); ++i) {
    point.seconds[i] = line.at("seconds").value(std::string(kActivityKeys[i]), 0.0);
  }
  if (line.contains("straggler")) point.straggler = line["straggler"].get<int>();
  if (line.contains("exit_code")) point.exit_code = line["exit_code"].get<int>();
  return point;
}

// To the start of a line.
void skip_to_the_end(std::ifstream& file) {
  constexpr std::streamoff kEndBytes = 256 << 10;  // more than a point with every scalar
  const std::streamoff here = file.tellg();
  const std::streamoff end = file.seekg(0, std::ios::end).tellg();
  file.seekg(std::max(here - 1, end - kEndBytes));
  file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
}

void read_launches(const std::filesystem::path& path, std::vector<LaunchHistory>& launches,
                   std::vector<std::string>& notes, bool only_the_end = false) {
  std::error_code unreadable;
  std::ifstream file;
  refresh_name(path);
  if (std::filesystem::is_regular_file(path, unreadable)) file.open(path);
  if (!file.is_open()) notes.push_back(fmt::format("{} cannot be read", path.string()));
  const std::size_t before = launches.size();
  int damaged = 0;
  for (std::string text; std::getline(file, text) && !file.eof();) {
    try {
      const json line = json::parse(text);
      if (line.contains("replicas")) {
        launches.push_back({line.at("time"),
                            line.at("step"),
                            line["replicas"],
                            line.at("nodes"),
                            {},
                            line.value("live", false),
                            line.value("boot_id", ""),
                            line.value("steady_time", 0.0)});
        if (only_the_end) skip_to_the_end(file);
      } else if (launches.size() > before) {
        launches.back().points.push_back(point_from(line));
      } else {
        ++damaged;
      }
    } catch (const json::exception&) {
      ++damaged;
    }
  }
  if (damaged > 0) {
    notes.push_back(fmt::format("{}: left out {} damaged line{}", path.string(), damaged,
                                damaged == 1 ? "" : "s"));
  }
}

}  // namespace

std::filesystem::path history_file(const std::filesystem::path& job_directory,
                                   std::uint64_t generation) {
  return job_directory / kHistoryFolder / fmt::format("{}{:06}{}", kPrefix, generation, kSuffix);
}

std::string encode_launch_line(const LaunchHistory& launch) {
  return json_text({{"time", launch.time},
                    {"step", launch.step},
                    {"replicas", launch.replicas},
                    {"nodes", launch.nodes},
                    {"live", launch.live},
                    {"boot_id", launch.boot_id},
                    {"steady_time", launch.steady_time}}) +
         '\n';
}

std::string encode_point_line(const Point& point) {
  json line;
  line["time"] = point.time;
  line["step"] = point.step;
  line["values"] = point.values;
  json& scalars = line["scalars"] = json::object();
  for (const auto& [name, scalar] : point.scalars) {
    scalars[name] = {{"step", scalar.step}, {"value", scalar.value}};
  }
  for (std::size_t i = 0; i < kActivityKeys.size(); ++i) {
    line["seconds"][std::string(kActivityKeys[i])] = point.seconds[i];
  }
  if (point.straggler) line["straggler"] = *point.straggler;
  if (point.exit_code) line["exit_code"] = *point.exit_code;
  return json_text(line) + '\n';
}

std::vector<LaunchHistory> read_history(const std::filesystem::path& job_directory,
                                        std::vector<std::string>& notes) {
  const std::filesystem::path folder = job_directory / kHistoryFolder;
  std::vector<std::string> names = FileSystem::real().list(folder);
  std::ranges::sort(names, {},
                    [](const std::string& name) { return std::pair(name.size(), name); });
  std::vector<LaunchHistory> launches;
  for (const std::string& name : names) {
    if (name.starts_with(kPrefix) && name.ends_with(kSuffix)) {
      read_launches(folder / name, launches, notes);
    }
  }
  return launches;
}

std::optional<LaunchHistory> read_end_of_launch(const std::filesystem::path& job_directory,
                                                std::uint64_t generation) {
  std::vector<LaunchHistory> launches;
  std::vector<std::string> notes;
  read_launches(history_file(job_directory, generation), launches, notes, /*only_the_end=*/true);
  return launches.empty() ? std::nullopt : std::optional(std::move(launches.back()));
}

}  // namespace limber
