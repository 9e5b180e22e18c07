#include "timings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numbers>

#include "limber/base/error.hpp"

namespace limber::fitting {
namespace {

constexpr double kShortestStep = 1e-9;
constexpr double kLongestStep = 1e9;
constexpr std::int64_t kManySteps = 10;

// A row's mean is off by its steps' spread over the root of their number, and by a part that no
// number of steps removes. Until a row shows its own spread, a usual one stands in.
constexpr double kUsualSpread = 0.2;
constexpr double kStepsToShowSpread = 4;
constexpr double kLastingError = 0.04;

// Rows of one allocation share its luck with the network, so each further one says less.
constexpr double kSharedLuck = 0.25;

double weight_of(std::int64_t count, double sum, double sum_of_squares) {
  const auto steps = static_cast<double>(count);
  double variance = kUsualSpread * kUsualSpread;
  if (const double shown = steps * sum_of_squares / (sum * sum) - 1; shown > -1e-6) {
    variance = (kStepsToShowSpread * variance + std::clamp(shown, 0.0, steps) * steps) /
               (kStepsToShowSpread + steps - 1);
  }
  return 1 / (kLastingError * kLastingError + variance / steps);
}

// Counts each kind of fault, and remembers its first row.
class Faults {
 public:
  void add(std::string_view what, const ProfileKey& key) {
    ++faults_.try_emplace(what, key, 0).first->second.second;
  }

  void describe(std::vector<std::string>& notes) const {
    for (const auto& [what, fault] : faults_) {
      const auto& [key, count] = fault;
      notes.push_back(fmt::format("{} ({} {}num_nodes {}, num_replicas {}, local_bsz {})", what,
                                  count, count == 1 ? "row: " : "rows, the first at ",
                                  key.num_nodes, key.num_replicas, key.local_bsz));
    }
  }

 private:
  std::map<std::string_view, std::pair<ProfileKey, std::int64_t>> faults_;
};

bool plausible(double seconds) {
  return seconds >= kShortestStep && seconds <= kLongestStep;
}

void add_parts_of_optim_step(const ProfileRow& row, TimedRow& timed, Faults& faults) {
  const auto part = [&](double sum) {
    const double mean = sum / static_cast<double>(row.optim_count);
    return plausible(mean) ? Timing{std::log(mean), timed.optim.weight} : Timing{};
  };
  const double unsynced = row.optim_step_time - row.optim_sync_time;
  if (!(row.optim_sync_time >= 0) || !part(unsynced)) {
    faults.add("ignored a sync time that is not between 0 and its step time", timed.key);
    return;
  }
  const bool alone = timed.key.num_replicas == 1;
  if (row.optim_sync_time == 0 && !alone) return;
  if (!alone) timed.unsynced = part(unsynced);
  if (row.optim_update_time > 0 && !timed.accum) {
    timed.compute_part = part(unsynced - row.optim_update_time);
  }
}

TimedRow timed_row(const ProfileKey& key, const ProfileRow& row, Faults& faults) {
  const auto mean_of = [&](std::int64_t count, double sum, double sum_of_squares) {
    if (count == 0) return Timing{};
    const double mean = sum / static_cast<double>(count);
    if (count > 0 && plausible(mean)) {
      return Timing{std::log(mean), weight_of(count, sum, sum_of_squares)};
    }
    faults.add("ignored steps whose mean time is not between 1e-9 and 1e9 s", key);
    return Timing{};
  };
  TimedRow timed{key, Shape({key.num_nodes, key.num_replicas}, key.local_bsz)};
  timed.accum = mean_of(row.accum_count, row.accum_step_time, row.accum_step_time_sqr);
  timed.optim = mean_of(row.optim_count, row.optim_step_time, row.optim_step_time_sqr);
  if (timed.optim) add_parts_of_optim_step(row, timed, faults);
  timed.many_steps = std::max(row.accum_count, row.optim_count) >= kManySteps;
  return timed;
}

// 0 for one replica, 1 for one node, 2 for several.
int kind_of(const TimedRow& row) {
  return (row.key.num_replicas > 1 ? 1 : 0) + (row.key.num_nodes > 1 ? 1 : 0);
}

}  // namespace

TimedRows timed_rows(const ProfileTable& table, std::vector<std::string>& notes) {
  TimedRows rows;
  rows.reserve(table.size());
  Faults faults;
  for (const auto& [key, row] : table) {
    if (key.num_nodes < 1 || key.num_nodes > key.num_replicas || key.local_bsz < 1) {
      faults.add("ignored an impossible allocation or batch size", key);
    } else if (row.accum_count == 0 && row.optim_count == 0) {
      faults.add("ignored a count of zero steps", key);
    } else if (const TimedRow timed = timed_row(key, row, faults); timed.accum || timed.optim) {
      rows.push_back(timed);
    }
  }
  faults.describe(notes);
  if (rows.empty()) {
    throw UsageError(fmt::format("cannot fit a model: no step was timed{}{}",
                                 notes.empty() ? "" : "; ", fmt::join(notes, "; ")));
  }
  return rows;
}

void balance_weights(TimedRows& rows) {
  double total = 0;
  std::map<Allocation, int> sharing;
  for (const TimedRow& row : rows) {
    total += std::max(row.accum.weight, row.optim.weight);
    ++sharing[row.shape.allocation];
  }
  const double scale = static_cast<double>(rows.size()) / total;
  for (TimedRow& row : rows) {
    for (Timing* timing : {&row.accum, &row.optim, &row.unsynced, &row.compute_part}) {
      timing->weight *= scale;
    }
    if (row.key.num_nodes > 1) {
      row.optim.weight /= 1 + kSharedLuck * (sharing[row.shape.allocation] - 1);
    }
  }
}

TimedRows thin_out(const TimedRows& rows, std::size_t limit) {
  if (rows.size() <= limit) return rows;
  std::array<std::vector<const TimedRow*>, 3> kinds;
  for (const TimedRow& row : rows) kinds[kind_of(row)].push_back(&row);
  std::ranges::stable_sort(kinds, {}, [](const auto& kind) { return kind.size(); });

  TimedRows kept;
  std::size_t kinds_left = kinds.size();
  for (const auto& kind : kinds) {
    const std::size_t count = std::min(kind.size(), (limit - kept.size()) / kinds_left--);
    for (std::size_t i = 0; i < count; ++i) {
      // One from each stretch, at an offset that cannot fall in step with the batch sizes.
      const std::size_t first = i * kind.size() / count;
      const std::size_t length = (i + 1) * kind.size() / count - first;
      const double offset = std::fmod(static_cast<double>(i) * std::numbers::phi, 1.0);
      kept.push_back(*kind[first + static_cast<std::size_t>(offset * static_cast<double>(length))]);
    }
  }
  return kept;
}

MeasuredRange measured_range(const TimedRows& rows) {
  MeasuredRange range{.min_local_bsz = rows.front().key.local_bsz};
  for (const TimedRow& row : rows) {
    const auto& [nodes, replicas, batch] = row.key;
    range.max_nodes = std::max(range.max_nodes, nodes);
    range.max_replicas = std::max(range.max_replicas, replicas);
    range.max_replicas_per_node = std::max(range.max_replicas_per_node, row.shape.per_node);
    range.min_local_bsz = std::min(range.min_local_bsz, batch);
    range.max_local_bsz = std::max(range.max_local_bsz, batch);
  }
  return range;
}

double quantile(std::vector<double> values, double share) {
  const double position = share * static_cast<double>(values.size() - 1);
  const auto below = values.begin() + static_cast<std::ptrdiff_t>(position);
  std::nth_element(values.begin(), below, values.end());
  if (below + 1 == values.end()) return *below;
  return std::lerp(*below, *std::min_element(below + 1, values.end()), std::fmod(position, 1.0));
}

}  // namespace limber::fitting
