#include "engine/loader_setup.hpp"

#include "common/agreement.hpp"
#include "common/names.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

constexpr std::int64_t kMaxBatchSize = std::int64_t{1} << 30;
constexpr std::int64_t kMaxDatasetSize = std::int64_t{1} << 62;
constexpr std::int64_t kMaxStepsPerEpoch = kMaxDatasetSize / kMaxBatchSize;
constexpr int kMaxPrefetchThreads = 256;

class Checks {
 public:
  Checks(const JobContext& job, const std::string& name)
      : job_(job), loader_(fmt::format("loader \"{}\"", name)) {
    require_plain_name("a loader's name", name);
  }

  template <class Value>
  void rule(bool holds, std::string_view field, const Value& value, std::string_view text) const {
    require(holds, fmt::format("{}: {}", loader_, field), value, text);
  }

  void between(const std::string& field, std::optional<std::int64_t> value, std::int64_t least,
               std::int64_t most) {
    if (value) {
      rule(*value >= least, field, *value, fmt::format("be at least {}", least));
      rule(*value <= most, field, *value, fmt::format("be at most {}", most));
    }
    shared(field, text_of(value));
  }

  void shared(const std::string& field, const std::string& value) {
    shared_.emplace_back(field, value);
  }

  void prefetch_threads(int count) const {
    rule(count >= 0 && count <= kMaxPrefetchThreads, "prefetch_threads", count,
         fmt::format("be from 0 to {}", kMaxPrefetchThreads));
  }

  void compare_ranks() const { require_same_on_all_ranks(job_.plane, loader_, shared_); }

 private:
  const JobContext& job_;
  std::string loader_;
  std::vector<std::pair<std::string, std::string>> shared_;
};

void check_against_record(const Checks& checks, const LoaderOptions& options,
                          std::optional<std::int64_t> dataset_size, const LoaderRecord& state) {
  const bool both_sized = dataset_size && state.dataset_size;
  checks.rule(dataset_size == state.dataset_size || (both_sized && options.size_may_grow),
              "the dataset's size", text_of(dataset_size),
              fmt::format("be what it was earlier in the job, {}; {}", text_of(state.dataset_size),
                          both_sized && dataset_size > state.dataset_size
                              ? "if samples were added at its end, set size_may_grow"
                              : "other data needs another job directory"));
  const bool in_order = state.order
                            ? state.order->position > 0 && state.order->position < state.order->size
                            : state.position > 0;
  checks.rule(!in_order || state.shuffle == options.shuffle, "shuffle", options.shuffle,
              "stay as it was until the trip through the data has ended");
}

std::int64_t smallest_size(const JobContext& job, const std::string& name, std::int64_t own) {
  std::int64_t smallest = own;
  for (const std::string& size :
       job.plane.allgather(fmt::format("the size of loader \"{}\"", name), detail::to_bytes(own))) {
    smallest = std::min(smallest, detail::from_bytes<std::int64_t>(size));
  }
  require(smallest <= kMaxDatasetSize, fmt::format("loader \"{}\": the dataset's size", name),
          smallest, fmt::format("be at most {}", kMaxDatasetSize));
  return smallest;
}

}  // namespace

LoaderRecord& set_up_loader(const JobContext& job, const Participants& participants,
                            const std::string& name, const LoaderOptions& options,
                            std::optional<std::int64_t> dataset_size) {
  Checks checks(job, name);
  require(!participants.has_loader(name), "a loader's name", fmt::format("\"{}\"", name),
          "differ from those of the other training loaders");
  const std::int64_t initial = options.batch_size;
  const std::int64_t largest = options.max_batch_size.value_or(initial);
  const std::int64_t reference = options.reference_batch_size.value_or(initial);
  const bool grows = options.size_may_grow && dataset_size;
  checks.shared("size_may_grow", grows ? "true" : "false");
  checks.between("the dataset's size", grows ? std::nullopt : dataset_size, 1, kMaxDatasetSize);
  checks.between("steps_per_epoch", options.steps_per_epoch, 1, kMaxStepsPerEpoch);
  checks.between("batch_size", initial, 1, kMaxBatchSize);
  checks.rule(largest >= initial, "max_batch_size", largest,
              fmt::format("be at least batch_size ({})", initial));
  checks.between("max_batch_size", options.max_batch_size, 1, kMaxBatchSize);
  checks.between("max_local_batch_size", options.max_local_batch_size, 1, kMaxBatchSize);
  checks.between("reference_batch_size", reference, 1, kMaxBatchSize);
  checks.rule(static_cast<bool>(options.scaling), "scaling", "empty", "be a rule");
  checks.rule(
      options.halve_steps || (largest == initial && initial <= reference), "halve_steps", "false",
      "be true if the batch adapts or exceeds reference_batch_size, since the gain needs two "
      "micro-batches in some steps; for ones of a fixed size, set max_local_batch_size");
  checks.prefetch_threads(options.prefetch_threads);
  checks.shared("shuffle", options.shuffle ? "true" : "false");
  checks.shared("balance_replicas", options.balance_replicas ? "true" : "false");
  checks.compare_ranks();

  const auto [entry, fresh] = job.record.loaders.try_emplace(name);
  LoaderRecord& state = entry->second;
  if (!fresh) check_against_record(checks, options, dataset_size, state);
  if (!fresh && state.reference_batch_size != reference) {
    job.job_log.warn(
        "loader \"{}\": the reference batch was {} and is now {}, which changes step.lr_factor(); "
        "set reference_batch_size to keep it",
        name, state.reference_batch_size, reference);
  }
  state.steps_per_epoch = options.steps_per_epoch;
  // Code that runs again after a restart may have made the dataset larger or smaller than it was.
  if (!grows || fresh) {
    state.dataset_size = grows ? smallest_size(job, name, *dataset_size) : dataset_size;
  }
  state.shuffle = options.shuffle;
  state.initial_batch_size = initial;
  state.reference_batch_size = reference;
  state.max_batch_size = options.max_batch_size;
  state.max_local_batch_size = options.max_local_batch_size;
  return state;
}

std::int64_t agree_on_grown_size(const JobContext& job, const std::string& name,
                                 const LoaderRecord& state, std::int64_t own) {
  const std::int64_t size = smallest_size(job, name, own);
  const std::int64_t least = std::max<std::int64_t>(1, state.dataset_size.value_or(0));
  require(size >= least, fmt::format("loader \"{}\": the dataset's size", name), size,
          fmt::format("be at least {} on every rank{}", least,
                      least > 1 ? ", as it was earlier in the job" : ""));
  return size;
}

void set_up_evaluation(const JobContext& job, const std::string& name, const EvalOptions& options,
                       std::int64_t dataset_size) {
  Checks checks(job, name);
  checks.between("the dataset's size", dataset_size, 1, kMaxDatasetSize);
  checks.between("local_batch_size", options.local_batch_size, 1, kMaxBatchSize);
  checks.prefetch_threads(options.prefetch_threads);
  checks.compare_ranks();
}

}  // namespace limber
