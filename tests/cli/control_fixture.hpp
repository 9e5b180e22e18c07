#pragma once

#include <nlohmann/json.hpp>

#include "cli/launcher_fixture.hpp"
#include "support/cluster.hpp"

namespace limber::test {

/// Real jobs of the ledger, with `limber status` and `limber stop` beside them.
class Control : public testing::Test {
 protected:
  /// It trains until let_finish() is called.
  [[nodiscard]] Arguments ledger(const Arguments& more = {}) const {
    Arguments command{program("ledger_trainer"), "epochs=1000000", "step_us=1000",
                      "until=" + (scratch / "finish").string()};
    command.insert(command.end(), more.begin(), more.end());
    return command;
  }

  [[nodiscard]] Arguments supervised(const Arguments& options, const Arguments& trainer) const {
    Arguments command{program("limber"), "run", "--dir", directory};
    command.insert(command.end(), options.begin(), options.end());
    command.emplace_back("--");
    command.insert(command.end(), trainer.begin(), trainer.end());
    return command;
  }

  void let_finish() const { write_file(scratch / "finish", ""); }

  [[nodiscard]] Arguments limber(const std::string& subcommand, const Arguments& more = {}) const {
    Arguments command{program("limber"), subcommand, directory};
    command.insert(command.end(), more.begin(), more.end());
    return command;
  }

  /// An empty object while there is no job.
  [[nodiscard]] nlohmann::json status() const {
    const Outcome outcome = run_command(limber("status", {"--json"}));
    return outcome.status == 0 ? nlohmann::json::parse(outcome.out) : nlohmann::json::object();
  }

  /// Such as "failed: killed".
  [[nodiscard]] std::string state() const {
    const nlohmann::json now = status();
    const std::string detail = now.value("detail", "");
    return now.value("state", "") + (detail.empty() ? "" : ": " + detail);
  }

  [[nodiscard]] bool comes_to(const std::string& text) const {
    return eventually([&] { return state().starts_with(text); });
  }

  /// Until the job has taken some more steps, on that many.
  [[nodiscard]] bool trains_on(int replicas) const {
    std::optional<int> first;
    return eventually([&] {
      const nlohmann::json now = status();
      if (now.value("state", "") != "running" || now["replicas"] != replicas) return false;
      if (!first) first = now["step"];
      return now["step"] > *first + 10;
    });
  }

  Scratch scratch;
  std::filesystem::path directory = scratch / "job";
};

}  // namespace limber::test
