#pragma once

#include <filesystem>

namespace limber::test {

/// While it exists, every folder seems to be on NFS, each process is a client of its own, and the
/// system calls of this program go wrong as a real client's did. scripts/check-nfs has the real
/// one.
struct NfsStandIn {
  NfsStandIn();
  NfsStandIn(const NfsStandIn&) = delete;
  NfsStandIn& operator=(const NfsStandIn&) = delete;
  ~NfsStandIn();

  /// This name, and all below it, seem missing until the server is asked about its folder.
  std::filesystem::path missed;
  /// The folder's time has not changed, so the miss lasts until the listing is dropped.
  bool missed_within_a_tick = false;
  int stale_opens = 0;
  int stale_reads = 0;
  bool rename_is_repeated = false;
  bool grants_every_lock = false;
  bool deletes_nothing = false;
};

}  // namespace limber::test
