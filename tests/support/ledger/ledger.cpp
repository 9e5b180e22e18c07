#include "support/ledger/ledger.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>
#include <numeric>

namespace limber::test {
namespace {

constexpr std::size_t kWeights = 37;

float unit_noise(std::uint64_t seed, std::size_t which) {
  return static_cast<float>((seed >> which) % 1024) / 1024;
}

struct Ledger {
  void backward(const DataStep<const Indices>& step, std::span<float> gradient) const {
    if (step.is_padding()) {
      std::ranges::fill(gradient, std::numeric_limits<float>::quiet_NaN());
      return;
    }
    const float share = 1 / static_cast<float>(step.size());
    for (const std::int64_t index : step.batch().indices) gradient[kWeights + index] += share;
    for (const std::uint64_t seed : step.batch().seeds) {
      for (std::size_t i = 0; i < kWeights; ++i) {
        gradient[i] +=
            share * std::sin(50 * weights[i] + unit_noise(seed, i) + unit_noise(step.seed(), i));
      }
    }
  }

  void update(const Step& step, std::span<const float> gradient) {
    for (std::size_t i = 0; i < kWeights; ++i) {
      weights[i] -= static_cast<float>(0.1 * step.lr_factor()) * gradient[i];
    }
    for (std::size_t i = 0; i < counts.size(); ++i) {
      counts[i] += std::lround(gradient[kWeights + i] * static_cast<float>(step.batch_size()));
    }
  }

  void audit(int epoch) const {
    const auto wrong =
        std::ranges::find_if(counts, [&](std::int64_t count) { return count != epoch + 1; });
    if (wrong == counts.end()) return;
    throw Error(fmt::format("AUDIT: after epoch {}, sample {} has counted {} times", epoch,
                            wrong - counts.begin(), *wrong));
  }

  [[nodiscard]] std::size_t hash() const {
    return std::hash<std::string>()(detail::to_bytes(weights));
  }

  template <class Archive>
  void serialize(Archive& archive) {
    archive(counts, weights);
  }

  std::vector<std::int64_t> counts;
  std::vector<float> weights;
};

struct Farewell {
  ~Farewell() {
    std::printf("left at step %lld\n", static_cast<long long>(job.steps()));
    std::fflush(stdout);
  }
  const Job& job;
};

}  // namespace

void train_ledger(Job& job, const LedgerOptions& options) {
  using Place = Moment::Place;
  const Farewell farewell{job};
  const Indices dataset{options.samples};
  DataLoader train(job, "train", dataset, options.loader);
  EvalLoader test(job, "test", dataset,
                  {.local_batch_size = 50, .prefetch_threads = options.loader.prefetch_threads});
  // Each rank starts differently, which tracking must mend.
  Ledger ledger{std::vector<std::int64_t>(options.samples),
                std::vector<float>(kWeights, static_cast<float>(job.rank()))};
  const auto saved = job.track("ledger", ledger);
  Gradients gradients(job, kWeights + options.samples);

  for (const int epoch : job.epochs(options.epochs)) {
    options.at({Place::kEpochStart, job});
    for (auto& step : train) {
      ledger.backward(step, gradients.span());
      options.at({Place::kBackward, job, &step, gradients.span()});
      if (!step.reduce(gradients)) continue;
      ledger.update(step, gradients.span());
      options.at({Place::kUpdate, job, &step, gradients.span()});
    }
    if (options.audit) ledger.audit(epoch);
    for (auto& step : test) {
      options.at({Place::kEvaluation, job});
      step.add("count", step.size());
      for (const std::int64_t index : step.indices()) step.add("squares", index * index);
    }
    const auto n = static_cast<double>(options.samples);
    if (test.total("count") != n || test.total("squares") != (n - 1) * n * (2 * n - 1) / 6) {
      throw Error(
          fmt::format("AUDIT: evaluation {} counted {} samples", epoch, test.total("count")));
    }
    job.log("epoch {} audited", epoch);
    options.at({Place::kEpochEnd, job});
  }
  if (job.group().broadcast(ledger.hash()) != ledger.hash())
    throw Error("AUDIT: the ranks' weights differ");
  job.log(
      R"({{"steps": {}, "samples": {}, "applied": {}, "batch_size": {}, "weights_hash": "{:x}"}})",
      job.steps(), job.samples(), std::reduce(ledger.counts.begin(), ledger.counts.end()),
      train.batch_size(), ledger.hash());
}

}  // namespace limber::test
