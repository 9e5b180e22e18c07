#pragma once

#include <gmock/gmock.h>

#include <set>
#include <string>
#include <vector>

#include "limber/base/error.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "support/cluster.hpp"
#include "support/tools.hpp"

namespace limber::test {

using testing::HasSubstr;

Arguments operator+(Arguments left, const Arguments& right);

/// The command's standard output. Throws if it fails.
std::string must_run(const Arguments& command);

/// Like eventually(), for a condition that starts a program: it leaves the cores to the job.
[[nodiscard]] bool in_time(const std::function<bool()>& condition);

bool is_installed(const std::string& name);
bool can_make_namespaces();
inline constexpr const char* kNamespaces = "iproute2, and root to make namespaces";

std::vector<pid_t> children_of(pid_t parent);
int count_of(std::string_view text, std::string_view part);

/// A job directory, with the commands that train in it.
class ClusterTest : public testing::Test {
 protected:
  /// The ledger, which audits each epoch, and trains until let_finish() is called.
  [[nodiscard]] Arguments ledger() const;
  void let_finish() const { write_file(scratch / "finish", ""); }

  /// The example, on a small part of its data.
  static Arguments example(int epochs);
  static constexpr int kEndless = 1'000'000;
  static constexpr int kExampleSamples = 640;

  /// Expects the example's last line to show that it used each sample once an epoch.
  static void expect_example_finished(const std::string& output, int epochs);

  [[nodiscard]] JobRecord saved() const { return read_job_record(directory); }
  /// The pairs of node and replica counts in the saved profile.
  [[nodiscard]] std::set<std::pair<int, int>> profiled() const;

  Scratch scratch;
  std::filesystem::path directory = scratch / "job";
};

}  // namespace limber::test
