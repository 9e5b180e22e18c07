#include "telemetry/memory_snapshots.hpp"

#include "engine/job_core.hpp"

namespace limber {

MemorySnapshots::MemorySnapshots(const JobCore& core)
    : core_(core),
      chosen_(core.plane.rank() == 0 || core.settings.memory.all_ranks),
      output_(core, {"memory", "memory snapshot", ".json"},
              ScheduledOutput::schedule_in(core.settings.memory), core.settings.memory.dir,
              chosen_) {}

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
  snapshot.rank = core_.plane.rank();
  snapshot.step = step;
  std::uint64_t& gradient_bytes = snapshot.buffers["gradients"];
  for (const auto& handle : core_.gradients) {
    if (const auto gradients = handle.lock()) gradient_bytes += gradients->buffer->bytes();
  }
  const bool saves = snapshot.rank == 0 && core_.checkpointer.enabled();
  snapshot.buffers["checkpoint_copy"] = saves ? core_.checkpointer.state_bytes() : 0;
  for (const auto& handle : sources_) {
    const auto source = handle.lock();
    if (!source) continue;
    std::optional<std::uint64_t>& bytes = snapshot.sources[source->name];
    try {
      bytes = source->bytes();
    } catch (const std::exception& error) {
      core_.log.warn("cannot measure memory \"{}\": {}", source->name, error.what());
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
  if (!chosen_ || core_.interrupted_with) return;
  try {
    while_unwinding_ = measure(core_.record.step + 1);
  } catch (...) {
    while_unwinding_.reset();  // note_failure measures again, with memory to spare
  }
}

void MemorySnapshots::note_failure(const std::exception& error) {
  if (!chosen_ || !reports_out_of_memory(error)) return;
  // A job without a directory writes files only where it was told to.
  if (core_.directory.empty() && !output_.schedule().any()) return;
  const std::int64_t step = core_.record.step + 1;
  MemorySnapshot snapshot =
      while_unwinding_ && while_unwinding_->step == step ? *while_unwinding_ : measure(step);
  snapshot.out_of_memory = true;
  write(std::move(snapshot));
}

void MemorySnapshots::finish(int exit_code) const {
  if (exit_code == exit_code::kFinished) output_.warn_if_never_reached();
}

}  // namespace limber
