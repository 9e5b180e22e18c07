#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "limber/base/internal/time.hpp"

namespace limber {

/// A directory's latest generation, as an outsider sees it.
struct LeaseView {
  enum class Holder {
    kExists,  ///< It may be frozen, or on a machine that has failed: see `silence`.
    kReleased,
    kGone,  ///< It was killed, or there has never been one.
  };

  std::uint64_t generation = 0;  ///< 0 if there is none.
  /// The generation in which the holder's launch began. Nothing if the holder was built with a
  /// Limber that gives no status, and takes no order to stop.
  std::optional<std::uint64_t> origin;
  Holder holder = Holder::kGone;
  std::string status;                                ///< As LeaseHooks last gave it.
  std::chrono::system_clock::time_point last_heard;  ///< By the file system's clock.
  Seconds silence{0};                                ///< Since then.
  bool members_remain = false;                       ///< Other ranks have outlived the holder.
  bool told_to_stop = false;
};

/// Follows a directory's lease from any host, whatever its clock says. Needs no write access, and
/// no locks that reach across hosts.
class LeaseWatch {
 public:
  explicit LeaseWatch(std::filesystem::path job_directory);
  ~LeaseWatch();

  /// At once where locks and clocks leave no doubt. Otherwise it waits for a sign of life: half
  /// a second for the holder's, and a second more if it has left members whose locks are hidden.
  LeaseView look();

  /// Needs write access. Only that generation obeys, and those that follow it in the same launch.
  void order_stop(std::uint64_t generation) const;

 private:
  struct Vigil;

  std::optional<LeaseView> glance(std::uint64_t generation);

  std::filesystem::path directory_;
  std::unique_ptr<Vigil> vigil_;
};

/// The latest generation, if it has been told to stop. Nothing if the directory cannot be read.
std::optional<std::uint64_t> generation_told_to_stop(const std::filesystem::path& job_directory);

}  // namespace limber
