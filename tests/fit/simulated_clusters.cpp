#include "simulated_clusters.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

#include "limber/fit/fit.hpp"

namespace limber::test {
namespace {

constexpr int kMostNodes = 5;
constexpr int kStepsPerRun = 4;
constexpr double kBucketBytes = 25e6;
constexpr double kBusLatency = 1e-5;

// The standard's distributions differ between libraries, but its generators do not.
class Luck {
 public:
  explicit Luck(unsigned seed) : random_(seed) {}

  double uniform() { return (static_cast<double>(random_()) + 0.5) / 0x1p32; }
  double between(double low, double high) { return low * std::pow(high / low, uniform()); }
  double factor(double deviation) {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    return std::exp(deviation * radius * std::cos(2 * std::numbers::pi * uniform()));
  }

 private:
  std::mt19937 random_;
};

// Seconds are on a GPU of speed 1.
struct Workload {
  explicit Workload(Luck& luck)
      : gradient_bytes(luck.between(1e7, 6e8)),
        smallest_batch(static_cast<std::int64_t>(luck.between(2, 64))),
        smallest_time(gradient_bytes * luck.between(3e-10, 2e-9)),
        launch_time(smallest_time * luck.between(0.1, 0.8)),
        loading_share(luck.between(0.02, 1.5)),
        starving(luck.between(0.1, 2)) {}

  double gradient_bytes;
  std::int64_t smallest_batch;
  double smallest_time;  // of the smallest batch's kernels
  double launch_time;    // on a core
  double loading_share;  // core seconds for a second of kernels
  double starving;
};

// The nodes and the routes that an allocation happened to get.
struct Lot {
  std::vector<double> node_pace;
  double link_efficiency = 0;
};

std::vector<int> place(const SimulatedCluster& cluster, Allocation allocation, Luck& luck) {
  const int nodes = allocation.num_nodes;
  std::vector<int> replicas(nodes, 1);
  for (int placed = nodes; placed < allocation.num_replicas;) {
    int& count =
        replicas[cluster.uneven ? static_cast<int>(luck.uniform() * nodes) : placed % nodes];
    if (count == cluster.gpus_per_node) continue;
    ++count;
    ++placed;
  }
  return replicas;
}

double ring_time(int members, double bytes, double rate, double latency) {
  return 2 * (members - 1) * (bytes / members / rate + latency);
}

double reduction_time(const SimulatedCluster& cluster, Allocation allocation, int fullest,
                      double bytes, double link_luck) {
  const auto [nodes, replicas] = allocation;
  const double bus =
      cluster.bus_rate / std::max(1.0, 1.5 * fullest / cluster.gpus_per_switch - 0.5);
  const double within = ring_time(fullest, bytes, bus, kBusLatency);
  if (nodes == 1) return within;
  const double link =
      link_luck * cluster.link_gbps * 1e9 / 8 / (1 + cluster.link_sharing * (fullest - 1));
  if (cluster.hierarchical) return within + ring_time(nodes, bytes, link, cluster.link_latency);
  return ring_time(replicas, bytes, std::min(bus, link), kBusLatency) +
         2 * nodes * cluster.link_latency;
}

ProfileRow run(const SimulatedCluster& cluster, const Workload& work, Allocation allocation,
               double kernels, const Lot& lot, Luck& luck) {
  const std::vector<int> placement = place(cluster, allocation, luck);
  const int buckets = static_cast<int>(std::ceil(work.gradient_bytes / kBucketBytes));
  const double bucket_time = reduction_time(cluster, allocation, std::ranges::max(placement),
                                            work.gradient_bytes / buckets,
                                            lot.link_efficiency * luck.factor(cluster.noise));
  const double run_luck = luck.factor(cluster.noise / 2);
  double step = 0;
  double compute = 0;
  for (int i = 0; i < kStepsPerRun; ++i) {
    double slowest = 0;
    for (int node = 0; node < allocation.num_nodes; ++node) {
      const int neighbours = placement[node];
      const double pace = run_luck * lot.node_pace[node];
      const double cores = 1.0 * cluster.cores / neighbours;
      const double launches = work.launch_time / cluster.gpu_speed * (1 + 1 / cores);
      const double busy = std::max(kernels / cluster.gpu_speed, launches) + launches / 2;
      const double loading = kernels * work.loading_share / (cores - 0.5);
      for (int replica = 0; replica < neighbours; ++replica) {
        // The cores are not shared out fairly, so the last replica of a full node falls behind.
        const double starved = 1 + work.starving * replica * replica / neighbours / cluster.cores;
        const double own =
            pace * std::max(busy, loading) * starved * luck.factor(0.02 + 0.1 / cores);
        compute += own / allocation.num_replicas / kStepsPerRun;
        slowest = std::max(slowest, own);
      }
    }
    // The backward pass is the last two thirds, and frees the buckets one by one.
    double done = 0;
    for (int bucket = 1; bucket <= buckets; ++bucket) {
      const double ready = cluster.overlaps ? slowest * (1 + 2.0 * bucket / buckets) / 3 : slowest;
      done = std::max(done, ready) + bucket_time;
    }
    step += done / kStepsPerRun;
  }
  return {.optim_count = 1,
          .optim_step_time = step,
          .optim_sync_time = allocation.num_replicas > 1 ? step - compute : 0};
}

enum class Role { kFitted, kAsked, kUnused };

Role role_of(const ProfileKey& key, Question question, int per_node, std::int64_t smallest) {
  const auto [nodes, replicas, batch] = key;
  if (question == kOtherHalf) return (nodes + replicas / 2) % 2 ? Role::kFitted : Role::kAsked;
  if (question == kFiveNodes) return nodes <= 2 ? Role::kFitted : Role::kAsked;
  if (question == kTenRows) {  // at most; as one job collects them while it grows
    const bool visited = replicas <= 2
                             ? replicas == nodes || nodes == 1
                             : replicas == nodes * per_node && nodes % 3 != 0 && nodes < 5;
    const bool lone_pair = nodes == 2 && replicas == 2 && per_node > 1;
    const std::int64_t first = smallest << (replicas + nodes) % 3;
    return visited && !lone_pair && (batch == first || batch == 4 * first) ? Role::kFitted
                                                                           : Role::kAsked;
  }
  return nodes == 1 ? Role::kFitted : nodes == 2 ? Role::kAsked : Role::kUnused;
}

void add_score(const ProfileTable& asked, const ThroughputModel& model, double weight,
               Accuracy& score) {
  const double share = weight / static_cast<double>(asked.size());
  for (const auto& [key, row] : asked) {
    const Allocation allocation{key.num_nodes, key.num_replicas};
    const double time = row.optim_step_time;
    const auto [low, high] = model.optim_step_interval(allocation, key.local_bsz);
    score.error += share * std::abs(model.optim_step_time(allocation, key.local_bsz) / time - 1);
    score.width += share * high / low;
    score.coverage += low <= time && time <= high ? share : 0;
  }
}

}  // namespace

SimulatedJob simulate_job(const SimulatedCluster& cluster, unsigned seed) {
  Luck luck(seed);
  const Workload work(luck);
  const double link_efficiency = luck.between(0.2, 0.95);
  std::array<double, 5> kernels{};  // some batch sizes suit the kernels better
  for (int size = 0; size < std::ssize(kernels); ++size) {
    kernels[size] = work.smallest_time * (1 << size) * luck.factor(0.05);
  }
  SimulatedJob job{.gradient_bytes = static_cast<std::int64_t>(work.gradient_bytes)};
  Lot lot;
  for (int nodes = 1; nodes <= kMostNodes; ++nodes) {
    lot.node_pace.push_back(luck.factor(2 * cluster.noise));
    lot.link_efficiency = link_efficiency * luck.factor(3 * cluster.noise);
    const int stride = std::max(1, nodes * cluster.gpus_per_node / 8);
    for (int replicas = nodes * cluster.gpus_per_node; replicas >= nodes; replicas -= stride) {
      for (int size = 0; size < std::ssize(kernels); ++size) {
        job.timings[{nodes, replicas, work.smallest_batch << size}] =
            run(cluster, work, {nodes, replicas}, kernels[size], lot, luck);
      }
    }
  }
  return job;
}

std::array<Accuracy, kQuestions> score_fit(const SimulatedCluster& cluster, unsigned first_seed,
                                           unsigned jobs) {
  std::array<Accuracy, kQuestions> scores{};
  for (unsigned seed = first_seed; seed < first_seed + jobs; ++seed) {
    const SimulatedJob job = simulate_job(cluster, seed);
    const std::int64_t smallest = job.timings.begin()->first.local_bsz;
    for (int question = 0; question < kQuestions; ++question) {
      ProfileTable fitted;
      ProfileTable asked;
      for (auto [key, row] : job.timings) {
        if (seed % 2 == 0) row.optim_sync_time = 0;
        const Role role = role_of(key, Question(question), cluster.gpus_per_node, smallest);
        if (role != Role::kUnused) (role == Role::kFitted ? fitted : asked)[key] = row;
      }
      FitOptions options;
      if (question == kSecondNodeGivenSize) options.gradient_bytes = job.gradient_bytes;
      if (question == kSecondNodeGivenLink) {
        options = {.gradient_bytes = job.gradient_bytes, .link_gbps = cluster.link_gbps};
      }
      add_score(asked, fit_model(fitted, options).model, 1.0 / jobs, scores[question]);
    }
  }
  return scores;
}

double mean_coverage(const std::array<Accuracy, kQuestions>& scores) {
  double sum = 0;
  for (const Accuracy& score : scores) sum += score.coverage;
  return sum / static_cast<double>(scores.size());
}

}  // namespace limber::test
