#include "adaptdl/hints.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "adaptdl/supervisor_client.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/runtime/internal/planning.hpp"

namespace limber {
namespace {

using Json = nlohmann::ordered_json;

// Often while the job is young, since it gets no more replicas until it has been heard from.
constexpr Seconds kFirstPause{0.25};
constexpr Seconds kLongestPause{30};

// Schedulers divide by these times and take their logarithms.
constexpr double kLeastSeconds = 1e-8;

// One bad number would raise in the allocator that all of a cluster's jobs share.
void add_if_finite(Json& hints, const char* key, const Json& numbers) {
  const auto finite = [](const Json& number) { return std::isfinite(number.get<double>()); };
  if (std::all_of(numbers.begin(), numbers.end(), finite)) hints[key] = numbers;
}

// A reduction's time with two replicas, and its growth with each further one.
struct Line {
  double alpha = 0;
  double beta = 0;
};

// Of a fitted line, what timings at these replica counts show. The rest is taken to cost nothing.
Line measured_part(Line fitted, const std::set<int>& counts) {
  if (counts.size() > 1) return fitted;
  return {counts.empty() ? 0 : fitted.alpha + fitted.beta * (*counts.begin() - 2)};
}

// A scheduler grants only what it expects to gain from, so a cautious guess is never put to the
// test. Whichever of one node and several is unmeasured is taken to be as fast as the other.
PolluxParameters optimistic(PolluxParameters fitted, const ProfileTable& profile) {
  std::set<int> on_one_node;
  std::set<int> across_nodes;
  for (const auto& [key, row] : profile) {
    if (row.optim_count == 0 || key.num_replicas == 1) continue;
    (key.num_nodes == 1 ? on_one_node : across_nodes).insert(key.num_replicas);
  }
  Line within = measured_part({fitted.alpha_r, fitted.beta_r}, on_one_node);
  Line across = measured_part({fitted.alpha_n, fitted.beta_n}, across_nodes);
  if (across_nodes.empty()) across = within;
  // Pods on one machine are separate nodes to Limber, but one node to their scheduler.
  if (on_one_node.empty()) within = across;
  return {fitted.alpha_c, fitted.beta_c, across.alpha, across.beta,
          within.alpha,   within.beta,   fitted.gamma};
}

void add_performance(Json& hints, const ProfileTable& profile) {
  PolluxParameters fitted;
  try {
    fitted = optimistic(fit_model(profile, {.kind = ModelKind::kPollux}).model.pollux(), profile);
  } catch (const Error&) {
    return;  // no step has been timed yet
  }
  const auto time = [](double seconds) { return std::max(seconds, kLeastSeconds); };
  add_if_finite(hints, "perfParams",
                {{"alpha_c", time(fitted.alpha_c)},
                 {"beta_c", time(fitted.beta_c)},
                 {"alpha_n", time(fitted.alpha_n)},
                 {"beta_n", time(fitted.beta_n)},
                 {"alpha_r", time(fitted.alpha_r)},
                 {"beta_r", time(fitted.beta_r)},
                 {"gamma", std::clamp(fitted.gamma, 1.0, 10.0)}});
}

}  // namespace

std::string encode_hints(const ProfileTable& profile, const LoaderRecord& loader, int replicas) {
  int most_replicas = profile.empty() ? replicas : 1;
  for (const auto& [key, row] : profile) most_replicas = std::max(most_replicas, key.num_replicas);
  Json hints = {{"initBatchSize", loader.initial_batch_size},
                {"maxBatchSize", nullptr},
                {"localBszBounds", nullptr},
                {"maxProfiledReplicas", most_replicas},
                {"gradientAccumulation", true},
                {"globalBatchSize", loader.batch_size}};
  const BatchLimits limits = recorded_limits(loader);
  if (loader.max_batch_size) hints["maxBatchSize"] = limits.max_batch_size;
  if (limits.max_local_batch_size) hints["localBszBounds"] = {1, *limits.max_local_batch_size};

  // The scheduler knows no reference batch but the initial one.
  const double variance = loader.noise.grad_var(loader.initial_batch_size);
  if (loader.grad_sqr() + variance > 0) {
    add_if_finite(hints, "gradParams", {{"norm", loader.grad_sqr()}, {"var", variance}});
  }
  add_performance(hints, profile);
  return hints.dump(2) + '\n';
}

struct Hints::Destinations {
  void deliver(const ProfileTable& profile, const LoaderRecord& loader) {
    std::string json;
    attempt(file_failing, "write hints.json", [&] {
      json = encode_hints(profile, loader, replicas);
      const std::scoped_lock lock(mutex);
      if (!closed && !file.empty()) replace_file(file, json, {.durable = false});
    });
    writing = false;
    if (!supervisor || json.empty() || sending.exchange(true)) return;
    attempt(supervisor_failing, "send hints to the supervisor at " + supervisor->url.authority,
            [&] { put_hints(*supervisor, json); });
    sending = false;
  }

  // Warns once for each run of failures.
  void attempt(bool& failing, std::string_view what, const std::function<void()>& action) {
    try {
      action();
      failing = false;
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex);
      if (!closed && !std::exchange(failing, true)) log.warn("cannot {}: {}", what, error.what());
    }
  }

  std::filesystem::path file;
  std::optional<SupervisorClient> supervisor;
  int replicas = 1;
  Logger log;

  // Apart, so that a silent supervisor does not hold the file back.
  std::atomic<bool> writing = false;
  std::atomic<bool> sending = false;
  bool file_failing = false;
  bool supervisor_failing = false;

  std::mutex mutex;
  bool closed = false;  // the job has ended: its directory and its log are not to be touched
};

Hints::~Hints() {
  if (!destinations_) return;
  const std::scoped_lock lock(destinations_->mutex);
  destinations_->closed = true;
}

void Hints::begin(const std::filesystem::path& directory,
                  const std::optional<SupervisorClient>& supervisor, int replicas,
                  const Logger& log) {
  if (directory.empty() && !supervisor) return;
  destinations_ = std::make_shared<Destinations>();
  if (!directory.empty()) destinations_->file = directory / "hints.json";
  destinations_->supervisor = supervisor;
  destinations_->replicas = replicas;
  destinations_->log = log;
  due_ = Clock::now();
}

void Hints::publish(const JobRecord& record, const LoaderRecord& loader) {
  pause_ = std::clamp(2 * pause_, kFirstPause, kLongestPause);
  due_ = deadline_after(pause_);
  if (destinations_->writing.exchange(true)) return;
  try {
    std::thread(&Destinations::deliver, destinations_, corrected_profile(record), loader).detach();
  } catch (const std::system_error&) {
    destinations_->writing = false;  // there may be a thread to spare next time
  }
}

}  // namespace limber
