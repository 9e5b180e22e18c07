#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

struct SupervisorClient;

/// What a scheduler needs to size the job, as JSON in AdaptDL's terms. Takes a fit.
std::string encode_hints(const ProfileTable& profile, const LoaderRecord& loader, int replicas);

/// Tells schedulers about the job: through hints.json, and through AdaptDL's supervisor. The work
/// is done on threads that are left behind when the job ends.
class Hints {
 public:
  Hints() = default;
  Hints(const Hints&) = delete;
  Hints& operator=(const Hints&) = delete;
  ~Hints();

  /// On rank 0. Until then, observe() does nothing.
  void begin(const std::filesystem::path& directory,
             const std::optional<SupervisorClient>& supervisor, int replicas, const Logger& log);

  /// After each optimizer step.
  void observe(const JobRecord& record, const LoaderRecord& loader, Clock::time_point now) {
    if (now >= due_) publish(record, loader);
  }

 private:
  struct Destinations;

  void publish(const JobRecord& record, const LoaderRecord& loader);

  Clock::time_point due_ = Clock::time_point::max();
  Seconds pause_{0};
  std::shared_ptr<Destinations> destinations_;
};

}  // namespace limber
