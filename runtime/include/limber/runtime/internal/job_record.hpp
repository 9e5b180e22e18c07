#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "limber/metrics/profile.hpp"

namespace limber {

/// Smoothed gradient statistics: decayed sums, and the decayed count that turns them into means.
struct NoiseRecord {
  double grad_sqr_sum = 0;
  double sample_var_sum = 0;  ///< Per-sample variance, so that it holds for any reference batch.
  double weight = 0;
  std::int64_t observations = 0;

  /// The true gradient's squared norm, and the gradient's variance at a batch size.
  [[nodiscard]] double grad_sqr() const;
  [[nodiscard]] double grad_var(std::int64_t batch_size) const;
};

/// The trip through a dataset that is under way, where passes are cut by steps_per_epoch.
struct OrderRecord {
  std::uint64_t seed = 0;  ///< Of all the loader's orders.
  std::int64_t number = 0;
  std::int64_t size = 0;
  std::int64_t position = 0;  ///< At most `size`: the next order begins with its first sample.
};

/// Where one training loader stands, and the batch that it uses.
struct LoaderRecord {
  std::optional<std::int64_t> dataset_size;  ///< Unset for a stream.
  int passes_done = 0;                       ///< In the job's current epoch.
  std::int64_t position = 0;                 ///< Samples used in the current pass.
  double effective_samples = 0;              ///< Progress, in samples at the reference batch.
  std::optional<int> section;                ///< Of the program, in which its last pass began.

  bool shuffle = true;
  std::int64_t batch_size = 0;  ///< The last chosen.
  std::int64_t initial_batch_size = 0;
  std::int64_t reference_batch_size = 0;
  std::optional<std::int64_t> max_batch_size;
  std::optional<std::int64_t> max_local_batch_size;
  NoiseRecord noise;
  std::optional<std::int64_t> steps_per_epoch;
  std::optional<OrderRecord> order;        ///< Without one, each pass is an order.
  std::optional<std::int64_t> memory_cap;  ///< On the local batch, learnt by running out of memory.

  /// The samples in a pass. Unset for a stream that only its trainer ends.
  [[nodiscard]] std::optional<std::int64_t> pass_size() const {
    return steps_per_epoch ? *steps_per_epoch * reference_batch_size : dataset_size;
  }
  /// Of `wanted`, the samples that the pass still has.
  [[nodiscard]] std::int64_t left_of(std::int64_t wanted) const;
  /// Moves on by a step.
  void use(std::int64_t samples);
  /// Changes the size of the orders that have not begun.
  void grow_to(std::int64_t size);

  [[nodiscard]] double grad_sqr() const { return noise.grad_sqr(); }
  [[nodiscard]] double grad_var() const { return noise.grad_var(reference_batch_size); }
};

/// A place in the program's saved epoch, or outside its loops, that a rerun can recognise.
struct ResumePoint {
  int section = 0;
  std::string event;  ///< Empty for none.

  friend bool operator==(const ResumePoint&, const ResumePoint&) = default;
};

/// What the batch controller has learnt beyond the profile.
struct CostRecord {
  /// Its corrections for drift. An empty row is one to ignore.
  ProfileTable steadied_rows;
  /// The time that those rows leave out, as it came in bursts or between steps.
  ProfileTable irregular_rows;
  double longest_burst = 0;  ///< In seconds. It is in no row.
};

/// Limber's own part of a checkpoint. Nothing in it depends on the rank or the replica count.
struct JobRecord {
  std::uint64_t seed = 0;
  std::int64_t step = 0;  ///< Optimizer steps committed.
  std::int64_t samples = 0;
  double progress = 0;
  int epoch = 0;
  bool epoch_begun = false;
  int launches = 0;
  int skipped_in_a_row = 0;
  std::optional<std::string> finish_reason;
  /// How far the program has come: 1 is its first job.epochs loop, 2 the code after that, and so
  /// on.
  int section = 0;
  ResumePoint resume_point;  ///< Where the trainer's states were as they are saved.
  std::string inexact;       ///< What a resume loses, if anything.
  std::int64_t last_finite_step = 0;
  std::set<std::string> done_once;
  std::set<std::string> initial_states;  ///< From init.from, until the trainer has used the model.
  std::map<std::string, LoaderRecord> loaders;
  ProfileTable profile;
  CostRecord costs;
  std::optional<std::int64_t> gradient_bytes;  ///< What the last step reduced.
};

/// The name of the checkpoint state that holds the JobRecord, as JSON.
inline constexpr std::string_view kJobRecordState = "limber.job";

std::string encode_job_record(const JobRecord& record);
JobRecord decode_job_record(std::string_view json);

/// The record in a job directory's newest good checkpoint. Throws an Error if there is none.
JobRecord read_job_record(const std::filesystem::path& job_directory);

}  // namespace limber
