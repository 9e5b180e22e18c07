#include "engine/job_core.hpp"

#include "common/agreement.hpp"

namespace limber {
namespace {

// Compared before the checkpoint is read, which ranks without a directory would not take part in.
JobRecord agree_on_fresh_record(ControlPlane& plane, Process& process) {
  const Settings& settings = process.settings;
  require_same_on_all_ranks(
      plane, "the settings",
      {{"LIMBER_DIR", process.launch.directory.empty() ? "unset" : "set"},
       {"seed", std::to_string(settings.seed)},
       {"check.divergence", settings.check.divergence},
       {"elastic.min_replicas", settings.elastic.min_replicas ? "set" : "unset"},
       {"limit.steps", text_of(settings.limit.steps)},
       {"limit.non_finite_steps", std::to_string(settings.limit.non_finite_steps)}});
  if (process.membership) process.membership->note_formed(plane);
  return {.seed = settings.seed};
}

void log_start(const JobContext& job, std::string_view how) {
  if (job.directory.empty()) job.job_log.warn("LIMBER_DIR is not set, so nothing will be saved");
  if (job.record.seed != job.settings.seed) {
    job.job_log.warn("seed is {}, but the job keeps the one it began with, {}", job.settings.seed,
                     job.record.seed);
  }
  const int replicas = job.plane.size();
  const int nodes = job.plane.num_nodes();
  job.job_log.info("{} step {}, epoch {}, on {} replica{} and {} node{}", how, job.record.step,
                   job.record.epoch, replicas, replicas == 1 ? "" : "s", nodes,
                   nodes == 1 ? "" : "s");
}

void judge_setback(const JobContext& job, bool resumed, std::int64_t last_update) {
  // With no state to load, whatever outlives the trainer would keep what it has learnt.
  if (!resumed && last_update > 0) {
    throw Error(
        fmt::format("no rank that remains has a valid state after step {}, and there is no "
                    "checkpoint, so the job must start again",
                    last_update));
  }
  if (job.record.step + 1 >= last_update) return;
  job.job_log.warn("no rank that remains has a valid state, so steps {} to {} are repeated",
                   job.record.step + 1, last_update);
}

}  // namespace

JobCore::JobCore(Process& owner, const GroupOptions& launch, const Logger& log)
    : plane_(launch, log),
      record_(agree_on_fresh_record(plane_, owner)),
      process(owner),
      job{owner.settings,
          owner.launch.directory,
          plane_,
          record_,
          log,
          launch.rank == 0 ? log : Logger(),
          owner.regrouped()},
      states(plane_),
      timer(job),
      telemetry(job, timer, process.regrouped() ? Clock::now() : process.launched),
      marks(job, states, telemetry, process.held),
      checkpointer(job, process.lease, process.held, states, marks, telemetry),
      resumed(checkpointer.restore()),
      position(record_, job.settings.limit.steps, job.job_log),
      replay(marks.replay()),
      memory_guard(job.directory, plane_.rank(), plane_.roster().generation, log),
      reducer_(plane_, job.settings.network.shared_memory, log,
               job.settings.network.wire == "bfloat16" ? Wire::kBfloat16 : Wire::kFloat32),
      participants(states),
      stops(process, job, states, participants, marks, checkpointer, timer, telemetry),
      epoch_loop(job, position, replay, marks, checkpointer, stops, participants),
      once(job, position, replay, marks, checkpointer, stops) {
  judge_setback(job, resumed, process.last_update);
  log_start(job, !resumed                ? "starting at"
                 : process.held.snapshot ? "going on after"
                                         : "resuming after");
  const bool saves = plane_.rank() == 0 && checkpointer.enabled();
  telemetry.start({{"gradients", [this] { return participants.gradient_bytes(); }},
                   {"checkpoint_copy", [this, saves] { return saves ? states.size() : 0; }}},
                  process.status);
  if (plane_.rank() == 0) hints.begin(job.directory, process.supervisor, plane_.size(), log);
}

Gpu& JobCore::gpu() {
  if (!process.gpu) {
    process.gpu = open_gpu(
        plane_, process.membership ? process.membership->free_gpu() : plane_.group().local_rank());
  }
  return *process.gpu;
}

std::shared_ptr<GradientsCore> JobCore::allocate_gradients(std::size_t size,
                                                           const GradientOptions& options) {
  auto gradients = std::make_shared<GradientsCore>(GradientsCore{nullptr, options, size});
  if (options.device == Device::kHost) {
    gradients->buffer = reducer_.allocate(size);
  } else {
    if (!gpu_reducer_) gpu_reducer_ = gpu().connect(plane_);
    timer.use_gpu(gpu(), [this] { return participants.device_stream(); });
    gradients->buffer =
        gpu_reducer_->allocate({size, options.element == ElementType::kBfloat16, options.stream});
  }
  participants.add(gradients);
  return gradients;
}

JobCore& core_of(Job& job) {
  return *job.core_;
}

}  // namespace limber
