#include "limber/fit/fit.hpp"

#include <ceres/jet.h>

#include <array>
#include <cmath>

#include "least_squares.hpp"
#include "limber/base/error.hpp"
#include "model_state.hpp"

namespace limber {
namespace {

constexpr int kSize = 7;
constexpr double kDeviation = 0.03;
using Dual = ceres::Jet<double, kSize>;

struct Timing {
  ProfileKey key;
  bool reduced;
  double seconds;
};

std::vector<Timing> timings_of(const ProfileTable& table) {
  std::vector<Timing> timings;
  const auto add = [&](const ProfileKey& key, bool reduced, double sum, std::int64_t count) {
    if (count > 0 && sum > 0) timings.push_back({key, reduced, sum / static_cast<double>(count)});
  };
  for (const auto& [key, row] : table) {
    add(key, false, row.accum_step_time, row.accum_count);
    add(key, true, row.optim_step_time, row.optim_count);
    if (row.optim_sync_time > 0) {
      add(key, false, row.optim_step_time - row.optim_sync_time, row.optim_count);
    }
  }
  return timings;
}

Dual log_time(const std::array<Dual, kSize>& p, const Timing& timing) {
  const Dual compute = p[0] + p[1] * static_cast<double>(timing.key.local_bsz);
  if (!timing.reduced || timing.key.num_replicas == 1) return log(compute);
  const int first = timing.key.num_nodes > 1 ? 2 : 4;
  const Dual network = p[first] + p[first + 1] * (timing.key.num_replicas - 2.0);
  const Dual gamma = 1.0 + 9.0 * p[6] / (1.0 + p[6]);
  return log(compute) + log(1.0 + pow(network / compute, gamma)) / gamma;
}

}  // namespace

FitResult fit_model(const ProfileTable& table, const FitOptions& /*options*/) {
  const std::vector<Timing> timings = timings_of(table);
  if (timings.empty()) throw Error("cannot fit a model: the profile has no timed step");
  const double time = std::log(timings.front().seconds / 2);
  const double batch = std::log(static_cast<double>(timings.front().key.local_bsz));
  const std::vector<double> prior{time, time - batch, time, time - 3, time - 2, time - 4, -2};

  const int size = static_cast<int>(timings.size()) + kSize;
  const auto evaluate = [&](const double* x, double* residuals, double* jacobian) {
    int row = 0;
    const auto emit = [&](const Dual& residual) {
      for (int i = 0; jacobian && i < kSize; ++i) jacobian[i * size + row] = residual.v[i];
      residuals[row++] = residual.a;
    };
    std::array<Dual, kSize> parameters;
    for (int i = 0; i < kSize; ++i) {
      parameters[i] = exp(Dual(x[i], i));
      emit((Dual(x[i], i) - prior[i]) / 2.0);
    }
    for (const Timing& timing : timings) {
      emit((log_time(parameters, timing) - std::log(timing.seconds)) / kDeviation);
    }
  };
  std::vector<double> p = prior;
  const double cost = fitting::minimise({size, evaluate}, p);
  for (double& value : p) value = std::exp(value);
  return {ThroughputModel(ThroughputModel::State{
      {p[0], p[1], p[2], p[3], p[4], p[5], 1 + 9 * p[6] / (1 + p[6])},
      kDeviation * std::sqrt(1 + cost / static_cast<double>(timings.size()))})};
}

}  // namespace limber
