#include "telemetry/memory_snapshots.hpp"

namespace limber {

MemorySnapshots::MemorySnapshots(const JobContext& job, OwnBuffers buffers)
    : job_(job),
      buffers_(std::move(buffers)),
      chosen_(job.plane.rank() == 0 || job.settings.memory.all_ranks),
      output_(job, {"memory", "memory snapshot", ".json"},
              ScheduledOutput::schedule_in(job.settings.memory), job.settings.memory.dir, chosen_) {
}

std::shared_ptr<void> MemorySnapshots::watch(const std::string& name,
                                             std::function<std::uint64_t()> bytes) {
  std::erase_if(sources_, [](const auto& handle) { return handle.expired(); });
  for (const auto& handle : sources_) {
    if (const auto other = handle.lock(); other && other->name == name) {
      throw UsageError(fmt::format("memory \"{}\" is watched already", name));
    }
  }
  auto source = std::make_shared<Source>(Source{name, std::move(bytes)});
  sources_.push_back(source);
  return source;
}

MemorySnapshot MemorySnapshots::measure(std::int64_t step) const {
  MemorySnapshot snapshot = measure_memory();
  snapshot.rank = job_.plane.rank();
  snapshot.step = step;
  for (const auto& [name, bytes] : buffers_) snapshot.buffers[name] = bytes();
  for (const auto& handle : sources_) {
    const auto source = handle.lock();
    if (!source) continue;
    std::optional<std::uint64_t>& bytes = snapshot.sources[source->name];
    try {
      bytes = source->bytes();
    } catch (const std::exception& error) {
      job_.log.warn("cannot measure memory \"{}\": {}", source->name, error.what());
    }
  }
  return snapshot;
}

void MemorySnapshots::write(MemorySnapshot snapshot) {
  output_.write({.first_step = snapshot.step,
                 .last_step = snapshot.step,
                 .folder_suffix = snapshot.out_of_memory ? "_out_of_memory" : "",
                 .encode = [held = std::move(snapshot)] { return encode_memory_snapshot(held); }});
}

void MemorySnapshots::note_unwinding() noexcept {
  if (!chosen_) return;
  try {
    while_unwinding_ = measure(job_.record.step + 1);
  } catch (...) {
    while_unwinding_.reset();  // note_failure measures again, with memory to spare
  }
}

void MemorySnapshots::note_failure(const std::exception& error) {
  if (!chosen_ || !reports_out_of_memory(error)) return;
  // A job without a directory writes files only where it was told to.
  if (job_.directory.empty() && !output_.schedule().any()) return;
  const std::int64_t step = job_.record.step + 1;
  MemorySnapshot snapshot =
      while_unwinding_ && while_unwinding_->step == step ? *while_unwinding_ : measure(step);
  snapshot.out_of_memory = true;
  write(std::move(snapshot));
}

void MemorySnapshots::finish(int exit_code) const {
  if (exit_code == exit_code::kFinished) output_.warn_if_never_reached();
}

}  // namespace limber
