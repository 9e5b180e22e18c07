#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "limber/base/internal/time.hpp"

// `limber resize` talks to `limber run` through files in the job directory, so it works from any
// host that sees the directory, and for exactly those who may write there.
namespace limber::cli {

/// Returns once the job runs on `replicas`. Throws an Error that says why if it will not.
void request_resize(const std::filesystem::path& job_directory, int replicas, Seconds timeout);

/// The launcher's end. It holds one request at a time.
class ResizeInbox {
 public:
  ResizeInbox(const std::filesystem::path& job_directory, std::uint64_t generation);

  /// The size that the current request asks for, looking for a new one if none is open.
  std::optional<int> poll();
  [[nodiscard]] std::optional<int> wanted() const { return wanted_; }

  /// Both answer the open request, and do nothing if there is none.
  void grant();
  void refuse(std::string_view reason);

 private:
  void answer(std::string_view text);

  std::filesystem::path folder_;
  std::string prefix_;
  std::filesystem::path request_;
  std::optional<int> wanted_;
  Clock::time_point last_look_;
};

}  // namespace limber::cli
