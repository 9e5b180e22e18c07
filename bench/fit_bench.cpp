// CPU time of fitting, of the batch search and of reading a table, and the fit's accuracy.
//
// usage: fit_bench [--tiny] [WORKLOAD...]
// A workload is a table of timings, or a folder of them. Without one, the rows are synthetic, and
// the fit is also scored on simulated clusters.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>
#include <sstream>

#include "../tests/fit/simulated_clusters.hpp"
#include "limber/base/error.hpp"
#include "limber/fit/fit.hpp"
#include "limber/fit/goodput.hpp"
#include "tables/timing_table.hpp"

namespace {

using namespace limber;
namespace fs = std::filesystem;

void report(std::string_view workload, std::string_view task, int repeats,
            const std::function<void()>& work) {
  std::vector<double> milliseconds;
  for (int i = 0; i < repeats; ++i) {
    const std::clock_t start = std::clock();
    work();
    milliseconds.push_back(1e3 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  std::ranges::sort(milliseconds);
  fmt::print("{:<12} {:<40} {:>13.3f}\n", workload, task, milliseconds[milliseconds.size() / 2]);
}

// 100 allocations at 10 batch sizes, with effects that Pollux's model lacks and 5% noise.
std::string synthetic_table(int rows) {
  std::mt19937 random(1);
  std::lognormal_distribution<> noise(0, 0.05);
  std::string text = "num_nodes,num_replicas,local_bsz,step_time,sync_time\n";
  for (int row = 0; row < rows; ++row) {
    const int nodes = 1 + row / 40 % 25;
    const int per_node = 1 + row / 10 % 4;
    const int replicas = nodes * per_node;
    const int batch = 4 << (row % 10);
    const double compute = std::hypot(0.03, 5e-4 * batch) * (1 + 0.02 * per_node) * noise(random);
    const double network = (nodes > 1 ? 0.1 + 0.02 * std::log2(nodes) : 0.03) * 2 * (replicas - 1) /
                           replicas * noise(random);
    const double step = std::hypot(compute, network);
    text += fmt::format("{},{},{},{:.6f},{:.6f}\n", nodes, replicas, batch, step, step - compute);
  }
  return text;
}

ProfileTable parse(const std::string& text) {
  std::istringstream input(text);
  ProfileTable table;
  read_timing_table(input, table);
  return table;
}

void load(const fs::path& path, ProfileTable& table) {
  if (fs::is_directory(path)) {
    for (const auto& entry : fs::directory_iterator(path)) load(entry.path(), table);
    return;
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) throw UsageError("cannot open " + path.string());
  read_timing_table(file, table);
}

void measure(std::string_view name, const ProfileTable& table, int repeats) {
  ProfileTable ten;
  std::ranges::sample(table, std::inserter(ten, ten.end()), 10, std::mt19937(1));
  report(name, fmt::format("fit {} rows", table.size()), repeats, [&] { fit_model(table); });
  report(name, "the same, with the left-out-rows report", repeats,
         [&] { fit_model(table, {.report_left_out = true}); });
  report(name, fmt::format("fit {} rows", ten.size()), repeats, [&] { fit_model(ten); });

  const ThroughputModel model = fit_model(table).model;
  for (const std::int64_t most : {std::int64_t{1024}, std::int64_t{1} << 40}) {
    report(name, fmt::format("best plan up to a batch of {}", most), repeats,
           [&] { best_plan(model, {1, 4}, {32, 32, most}, GradientNoise{1, 100}); });
  }
}

void score_clusters(unsigned jobs) {
  constexpr unsigned kFirstSeed = 1000;  // apart from the tests' jobs
  fmt::print("\n{:<26}", "error, high/low, coverage");
  for (const char* question : {"the other half", "from ten rows", "1 node to 2", "given the size",
                               "and the link", "2 nodes to 5"}) {
    fmt::print("{:>18}", question);
  }
  fmt::print("  coverage\n");
  for (const test::SimulatedCluster& cluster : test::kSimulatedClusters) {
    const auto scores = test::score_fit(cluster, kFirstSeed, jobs);
    fmt::print("{:<26}", cluster.name);
    for (const auto& [error, width, coverage] : scores) {
      fmt::print("{:>7.1f}%{:>5.1f}{:>4.0f}%", 100 * error, width, 100 * coverage);
    }
    fmt::print("{:>9.0f}%\n", 100 * test::mean_coverage(scores));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> workloads(argv + 1, argv + argc);
  const bool tiny = std::erase(workloads, "--tiny") > 0;
  const int repeats = tiny ? 1 : 21;
  fmt::print("{:<12} {:<40} {:>13}\n", "workload", "task", "median CPU ms");
  for (const fs::path path : workloads) {
    ProfileTable table;
    load(path, table);
    measure((path / "").parent_path().stem().string(), table, repeats);
  }
  if (workloads.empty()) {
    measure("synthetic", parse(synthetic_table(tiny ? 100 : 1000)), repeats);
    const int rows = tiny ? 1000 : 1'000'000;
    const std::string text = synthetic_table(rows);
    report("synthetic", fmt::format("read {} lines", rows), std::min(repeats, 3),
           [&] { parse(text); });
    score_clusters(tiny ? 1 : 40);
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "fit_bench: {}\n", error.what());
  return exit_code::kFailed;
}
