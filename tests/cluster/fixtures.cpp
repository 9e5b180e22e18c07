#include "cluster/fixtures.hpp"

#include <fmt/format.h>

#include <fstream>
#include <thread>

namespace limber::test {

Arguments operator+(Arguments left, const Arguments& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

std::string must_run(const Arguments& command) {
  const Outcome outcome = run_command(command);
  if (outcome.status != 0) {
    throw Error(fmt::format("{} failed: {}", testing::PrintToString(command), outcome.err));
  }
  return outcome.out;
}

bool in_time(const std::function<bool()>& condition) {
  return eventually([&] {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return false;
  });
}

bool is_installed(const std::string& name) {
  return run_command({"sh", "-c", "command -v \"$0\"", name}).status == 0;
}

bool can_make_namespaces() {
  return is_installed("ip") &&
         run_command({"unshare", "--net", "--pid", "--fork", "--mount-proc", "true"}).status == 0;
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    std::ifstream status(entry.path() / "status");
    for (std::string line; std::getline(status, line);) {
      if (line == fmt::format("PPid:\t{}", parent)) children.push_back(std::stoi(name));
    }
  }
  return children;
}

int count_of(std::string_view text, std::string_view part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string_view::npos; at = text.find(part, at + 1)) {
    ++count;
  }
  return count;
}

Arguments ClusterTest::ledger() const {
  return {program("ledger_trainer"), fmt::format("epochs={}", kEndless), "step_us=2000",
          "until=" + (scratch / "finish").string()};
}

Arguments ClusterTest::example(int epochs) {
  return {program("fashion_mnist"), "--train-samples", std::to_string(kExampleSamples), "--epochs",
          std::to_string(epochs)};
}

void ClusterTest::expect_example_finished(const std::string& output, int epochs) {
  const int samples = epochs * kExampleSamples;
  EXPECT_EQ(
      count_of(output, fmt::format(R"({{"steps": {}, "samples": {},)", samples / 32, samples)), 1)
      << output;
}

std::set<std::pair<int, int>> ClusterTest::profiled() const {
  std::set<std::pair<int, int>> allocations;
  for (const auto& [key, row] : saved().profile) {
    if (row.optim_count > 0) allocations.emplace(key.num_nodes, key.num_replicas);
  }
  return allocations;
}

}  // namespace limber::test
