// The election among the survivors of a lost peer. Each round is a folder that one of them claims.

#include "limber/checkpoint/internal/rescue.hpp"

#include <algorithm>
#include <charconv>
#include <thread>

#include "claim.hpp"
#include "layout.hpp"
#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/system_error.hpp"
#include "limber/checkpoint/internal/disk_space.hpp"
#include "presence.hpp"

namespace limber {
namespace {

using checkpoint::Path;

std::optional<std::int64_t> read_step(const Path& path) {
  const std::string text = read_small_file(path).value_or("");
  std::int64_t step = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), step).ec != std::errc()) {
    return std::nullopt;
  }
  return step;
}

void pause_after(Seconds waited) {
  std::this_thread::sleep_for(std::clamp(waited / 10, Seconds(0.002), Seconds(0.2)));
}

}  // namespace

std::int64_t save_as_survivor(const Path& job_directory, std::uint64_t generation,
                              const std::function<std::int64_t()>& save, Seconds patience,
                              const Logger& logger) {
  FileSystem& files = FileSystem::real();
  const Path rescue = checkpoint::rescue_folder(job_directory, generation);
  const Path step_file = checkpoint::rescued_step_file(job_directory, generation);
  // Every round is won by a different survivor, so each one's turn comes.
  for (int round = 0;; ++round) {
    const Path seat = rescue / std::to_string(round);
    std::optional<FileLock> elected;
    std::optional<checkpoint::Presence> presence;
    try {
      checkpoint::create_generation_folder(files, job_directory, generation);
      files.create_directory(rescue);
      if (const auto step = read_step(step_file)) return *step;
      elected = checkpoint::try_claim(
          seat, [&](const Path& draft, const FileLock& lock) { presence.emplace(draft, lock); });
    } catch (const Error& error) {
      checkpoint::require_current(files, job_directory, generation);
      if (!is_out_of_space(error) || !free_some_space(files, {job_directory, generation}, logger))
        throw;
      --round;
      continue;
    }

    if (elected && presence) {
      presence->follow(seat);
      const std::jthread beating = presence->keep_beating();
      const std::int64_t step = save();
      try {
        replace_file(step_file, std::to_string(step), {.durable = false});
      } catch (const Error& error) {
        logger.warn("the other survivors will save again: {}", error.what());
      }
      return step;
    }

    const auto start = Clock::now();
    checkpoint::PresenceWatch winner(seat);
    while (winner.anyone(checkpoint::claim_state(seat)).value_or(true) && !read_step(step_file) &&
           !files.exists(rescue / std::to_string(round + 1))) {
      const Seconds waited = Clock::now() - start;
      if (waited > patience) {
        logger.warn("the survivor elected to save has not finished in {} s", patience.count());
        break;
      }
      pause_after(waited);
    }
  }
}

std::optional<std::int64_t> await_survivor(const Path& job_directory, std::uint64_t generation,
                                           Seconds notice, Seconds patience) {
  for (const auto start = Clock::now();;) {
    const auto step = read_step(checkpoint::rescued_step_file(job_directory, generation));
    const bool begun =
        FileSystem::real().exists(checkpoint::rescue_folder(job_directory, generation));
    const Seconds waited = Clock::now() - start;
    if (step || waited > (begun ? notice + patience : notice)) return step;
    pause_after(waited);
  }
}

}  // namespace limber
