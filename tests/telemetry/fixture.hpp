#pragma once

#include <set>
#include <thread>

#include "runtime/fixture.hpp"

namespace limber::test {

/// One epoch of `steps` optimizer steps. `during` runs in each micro-batch, before the reduction,
/// and is given the step's number.
inline Trainer walk(std::int64_t steps, const std::function<void(Job&, std::int64_t)>& during = {},
                    const LoaderOptions& options = {.batch_size = 6}) {
  return [=](Job& job) {
    const Indices data{steps * options.batch_size};
    DataLoader train(job, "train", data, options);
    Gradients gradients(job, 250);
    for ([[maybe_unused]] const int epoch : job.epochs(1)) {
      for (auto& step : train) {
        gradients.span()[0] = 1 + static_cast<float>(step.seed() % 100) / 100;
        if (during) during(job, job.steps() + 1);
        std::ignore = step.reduce(gradients);
      }
    }
  };
}

inline Trainer walk_and_stop(std::int64_t steps, std::int64_t last) {
  return walk(steps, [last](Job& job, std::int64_t step) {
    if (step == last) job.request_stop();
  });
}

/// Relative to the folder, and sorted.
inline std::set<std::string> files_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  if (!std::filesystem::exists(folder)) return names;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

}  // namespace limber::test
