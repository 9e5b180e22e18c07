#include "limber/metrics/internal/memory.hpp"

#include <algorithm>
#include <new>

#include "json_text.hpp"
#include "limber/base/internal/files.hpp"

namespace limber {
namespace {

std::optional<std::uint64_t> bytes_in_status(const std::string& status, std::string_view field) {
  const std::size_t at = status.find(field);
  if (at == std::string::npos) return std::nullopt;
  return 1024 * std::stoull(status.substr(at + field.size()));
}

nlohmann::json or_null(std::optional<std::uint64_t> value) {
  return value ? nlohmann::json(*value) : nlohmann::json();
}

}  // namespace

MemorySnapshot measure_memory() {
  const std::string status = read_small_file("/proc/self/status").value_or("");
  return {.resident = bytes_in_status(status, "\nVmRSS:"),
          .peak_resident = bytes_in_status(status, "\nVmHWM:"),
          .device = measure_device_memory()};
}

std::string encode_memory_snapshot(const MemorySnapshot& snapshot) {
  nlohmann::json root;
  root["rank"] = snapshot.rank;
  root["step"] = snapshot.step;
  root["reason"] = snapshot.out_of_memory ? "out_of_memory" : "schedule";
  root["host"]["resident_bytes"] = or_null(snapshot.resident);
  root["host"]["peak_resident_bytes"] = or_null(snapshot.peak_resident);
  nlohmann::json& device = root["device"];
  if (snapshot.device) {
    device["used_bytes"] = snapshot.device->used_bytes;
    device["total_bytes"] = snapshot.device->total_bytes;
  }
  root["limber_bytes"] = snapshot.buffers;
  nlohmann::json& sources = root["trainer_bytes"] = nlohmann::json::object();
  for (const auto& [name, bytes] : snapshot.sources) sources[name] = or_null(bytes);
  return json_text(root, 2) + '\n';
}

// Device libraries have exception types of their own, but say much the same.
bool reports_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return true;
  std::string message = error.what();
  std::ranges::transform(message, message.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return message.find("out of memory") != std::string::npos ||
         message.find("allocate memory") != std::string::npos;
}

}  // namespace limber
