#pragma once

#include <gmock/gmock.h>

#include <limber/limber.hpp>

#include "limber/runtime/internal/job_record.hpp"
#include "support/cluster.hpp"
#include "support/ledger/ledger.hpp"

namespace limber::test {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Place = Moment::Place;
using Trainer = std::function<void(Job&)>;

/// Launches trainers, one after another, on one job directory.
class JobTest : public testing::Test {
 protected:
  testing::AssertionResult launch(int replicas, int status, const Trainer& trainer,
                                  const Environment& environment = {}) {
    Cluster cluster(replicas, directory(), [&](int) { return run(trainer); }, environment);
    testing::AssertionResult result = cluster.all_exit_with(status);
    output = cluster.output();
    return result;
  }

  testing::AssertionResult launch(int replicas, int status, const LedgerOptions& options) {
    return launch(replicas, status, [&](Job& job) { train_ledger(job, options); });
  }

  [[nodiscard]] std::filesystem::path directory() const { return scratch / std::to_string(job_); }
  [[nodiscard]] JobRecord saved() const { return read_job_record(directory()); }
  void start_another_job() { ++job_; }

  /// What follows each `label` in the output, up to the end of its line.
  [[nodiscard]] std::vector<std::string> printed_after(const std::string& label) const {
    std::vector<std::string> found;
    for (std::size_t at = output.find(label); at != std::string::npos;
         at = output.find(label, at)) {
      at += label.size();
      found.push_back(output.substr(at, output.find('\n', at) - at));
    }
    return found;
  }

  Scratch scratch;
  std::string output;  ///< Of the last launch.

 private:
  int job_ = 0;
};

/// Runs `body` once for each optimizer step of one pass.
template <class Loader>
void train_pass(Loader& loader, Gradients& gradients, const std::function<void(Step&)>& body = {}) {
  for (auto& step : loader) {
    if (step.reduce(gradients) && body) body(step);
  }
}

}  // namespace limber::test
