#include "memory_guard.hpp"

#include <algorithm>
#include <new>
#include <nlohmann/json.hpp>

#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"

namespace limber {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(MemoryGuard::Attempt, loader, local_bsz, deaths,
                                                boot_id, oom_kills)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(MemoryGuard::Notes, completed, caps, attempt,
                                                attempting)

namespace {

std::string boot_id() {
  return read_small_file("/proc/sys/kernel/random/boot_id").value_or("");
}

std::int64_t oom_kills() {
  constexpr std::string_view kField = "\noom_kill ";
  const std::string counters = read_small_file("/proc/vmstat").value_or("");
  const std::size_t at = counters.find(kField);
  return at == std::string::npos ? 0 : std::stoll(counters.substr(at + kField.size()));
}

// Device libraries have exception types of their own, but say much the same.
bool is_out_of_memory(const std::exception& error) {
  std::string message = error.what();
  std::ranges::transform(message, message.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         message.find("out of memory") != std::string::npos ||
         message.find("allocate memory") != std::string::npos;
}

}  // namespace

MemoryGuard::MemoryGuard(const std::filesystem::path& job_directory, int rank, Logger log)
    : file_(job_directory.empty() ? job_directory : job_directory / "memory-cap.json"),
      writes_(rank == 0 && !file_.empty()),
      log_(std::move(log)) {
  if (!writes_) return;
  read();
  if (notes_.attempting) judge_last_launch();
}

std::optional<std::int64_t> MemoryGuard::cap(const std::string& loader) const {
  const auto found = notes_.caps.find(loader);
  if (found == notes_.caps.end() || found->second < 1) return std::nullopt;
  return found->second;
}

bool MemoryGuard::begin_step(const std::string& loader, std::int64_t local_bsz) {
  loader_ = loader;
  local_bsz_ = local_bsz;
  if (!writes_ || local_bsz <= notes_.completed[loader]) return false;
  const bool again = notes_.attempt.loader == loader && notes_.attempt.local_bsz == local_bsz;
  notes_.attempt = {loader, local_bsz, again ? notes_.attempt.deaths : 0, boot_id(), oom_kills()};
  notes_.attempting = true;
  write();
  return true;
}

void MemoryGuard::complete_step() {
  if (notes_.attempting)
    notes_.completed[loader_] = std::max(notes_.completed[loader_], local_bsz_);
  abandon_step();
}

void MemoryGuard::abandon_step() {
  if (std::exchange(notes_.attempting, false)) {
    notes_.attempt = {};
    write();
  }
  local_bsz_ = 0;
}

bool MemoryGuard::note_failure(const std::exception& error) {
  if (file_.empty() || local_bsz_ == 0) return false;
  read();
  const bool lowered = is_out_of_memory(error) && local_bsz_ > 1;
  if (lowered) lower_cap(loader_, local_bsz_, "ran out of memory");
  // Either way the cause is known, and the next launch need not guess.
  if (std::exchange(notes_.attempting, false) || lowered) write();
  return lowered;
}

void MemoryGuard::judge_last_launch() {
  Attempt& attempt = notes_.attempt;
  ++attempt.deaths;
  if (attempt.boot_id == boot_id() && oom_kills() > attempt.oom_kills) {
    lower_cap(attempt.loader, attempt.local_bsz, "was killed by the kernel for lack of memory");
  } else if (attempt.deaths >= 2) {
    lower_cap(attempt.loader, attempt.local_bsz, "died twice in its first step");
  }
  notes_.attempting = false;
  write();
}

void MemoryGuard::lower_cap(const std::string& loader, std::int64_t local_bsz,
                            std::string_view cause) {
  const std::int64_t completed = notes_.completed[loader];
  const std::int64_t cap =
      std::max({std::int64_t{1}, local_bsz / 2, completed < local_bsz ? completed : 0});
  notes_.caps[loader] = cap;
  log_.warn(
      "the job {} at a local batch of {}, so loader \"{}\" now accumulates micro-batches of at "
      "most {}; delete {} to lift that",
      cause, local_bsz, loader, cap, file_.string());
}

// The guard is a precaution: trouble with its file must not end the job.
void MemoryGuard::read() {
  try {
    if (const auto text = read_small_file(file_))
      notes_ = nlohmann::json::parse(*text).get<Notes>();
  } catch (const std::exception& error) {
    log_.warn("ignoring {}: {}", file_.string(), error.what());
  }
}

void MemoryGuard::write() const {
  try {
    replace_file(file_, nlohmann::json(notes_).dump(1), {.durable = false});
  } catch (const Error& error) {
    log_.warn("{}", error.what());
  }
}

}  // namespace limber
