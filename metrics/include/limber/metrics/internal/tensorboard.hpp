#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "limber/metrics/internal/history.hpp"
#include "limber/metrics/internal/output_files.hpp"

namespace limber {

/// Starts the tags of Limber's own curves.
inline constexpr std::string_view kOwnTagPrefix = "limber/";

/// One launch's TensorBoard event file. Readers discard what earlier launches wrote past the step
/// that this one resumed after, so curves continue. Nothing touches the disk before write().
class EventFile {
 public:
  EventFile(std::filesystem::path folder, double time, std::int64_t resumed_after)
      : folder_(std::move(folder)), time_(time), resumed_after_(resumed_after) {}

  void write(const Point& point);

 private:
  std::filesystem::path folder_;
  double time_;
  std::int64_t resumed_after_;
  std::optional<RecordFile> file_;
};

/// An Event protocol buffer that holds one value.
std::string encode_scalar_event(double time, std::int64_t step, std::string_view tag, double value);
/// The payload between its length and checksums.
std::string frame_record(std::string_view payload);

}  // namespace limber
