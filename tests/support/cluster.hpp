#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace limber::test {

/// The ranks of one launch, started by hand with LIMBER_DIR, LIMBER_RANK and LIMBER_REPLICAS.
class Cluster {
 public:
  Cluster(int replicas, const std::filesystem::path& directory, const Arguments& command,
          const Environment& environment = {});
  /// Each rank is a fork that runs `main`, which is given its rank.
  Cluster(int replicas, const std::filesystem::path& directory, const std::function<int(int)>& main,
          const Environment& environment = {});

  Process& operator[](int rank) { return *ranks_.at(rank); }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }

  /// Waits for the ranks, but for `except`. A failure shows what they printed.
  testing::AssertionResult all_exit_with(int status, int except = -1);

  /// Both streams of every rank.
  [[nodiscard]] std::string output() const;

 private:
  std::vector<std::unique_ptr<Process>> ranks_;
};

/// `environment`, with the three variables that make a process a rank.
Environment as_rank(int rank, int replicas, const std::filesystem::path& directory,
                    Environment environment = {});

}  // namespace limber::test
