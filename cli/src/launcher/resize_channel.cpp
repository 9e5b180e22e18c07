#include "resize_channel.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <charconv>
#include <random>
#include <thread>
#include <utility>

#include "control/job_watch.hpp"
#include "limber/base/internal/file_system.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/checkpoint/internal/lease.hpp"
#include "run_options.hpp"

namespace limber::cli {
namespace {

using Path = std::filesystem::path;

constexpr std::string_view kGranted = "granted";
constexpr auto kLookInterval = std::chrono::milliseconds(40);

// A request names the launcher that it is meant for, so that a later one never acts on it.
std::string request_prefix(std::uint64_t generation) {
  return fmt::format("resize-{}-", generation);
}

Path answer_to(Path request) {
  return request.replace_extension(".answer");
}

std::optional<int> read_request(const Path& request) {
  try {
    const std::string text = read_small_file(request, 16).value_or("");
    int replicas = 0;
    std::from_chars(text.data(), text.data() + text.size(), replicas);
    if (replicas < 1 || replicas > kMaxLocalReplicas) return std::nullopt;
    return replicas;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

void request_resize(const Path& job_directory, int replicas, Seconds timeout) {
  FileSystem& files = FileSystem::real();
  const Path folder = launcher_folder(job_directory);
  const std::optional<std::uint64_t> generation = Lease::held_generation(folder);
  if (!generation) {
    throw Error(
        fmt::format("no `limber run` supervises {}; to change the size of a job that is "
                    "not running, start it with `limber run -n {}`",
                    job_directory.string(), replicas));
  }
  const Path request =
      folder / fmt::format("{}{:08x}.request", request_prefix(*generation), std::random_device()());
  replace_file(request, std::to_string(replicas), {.durable = false});

  const auto deadline = deadline_after(timeout);
  std::optional<std::string> answer;
  while (!answer) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    // Looked at first, because a launcher answers before it leaves.
    const bool gone = Lease::held_generation(folder) != generation;
    answer = read_small_file(answer_to(request));
    if (!answer && gone) answer = "its `limber run` has ended";
    if (!answer && Clock::now() > deadline) {
      answer = fmt::format("after {} s, {}", timeout.count(),
                           files.exists(request) ? "its `limber run` has not taken the request"
                                                 : "it is still at it; the resize will follow");
    }
  }
  files.discard(request);
  files.discard(answer_to(request));
  if (*answer != kGranted) {
    throw Error(fmt::format("the job in {} was not resized: {}", job_directory.string(), *answer));
  }
}

ResizeInbox::ResizeInbox(const Path& job_directory, std::uint64_t generation)
    : folder_(launcher_folder(job_directory)), prefix_(request_prefix(generation)) {
  for (const std::string& name : FileSystem::real().list(folder_)) {
    if (name.starts_with("resize-") && !name.starts_with(prefix_)) {
      FileSystem::real().discard(folder_ / name);
    }
  }
}

std::optional<int> ResizeInbox::poll() {
  if (wanted_ || Clock::now() - last_look_ < kLookInterval) return wanted_;
  last_look_ = Clock::now();
  try {
    for (const std::string& name : FileSystem::real().list(folder_)) {
      if (!name.starts_with(prefix_) || !name.ends_with(".request")) continue;
      request_ = folder_ / name;
      const std::optional<int> replicas = read_request(request_);
      // A request that cannot be removed would be served for ever.
      if (::unlink(request_.c_str()) == 0 && replicas) return wanted_ = replicas;
    }
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // Trouble with the disk must not end a running job.
  }
}

void ResizeInbox::grant() {
  answer(kGranted);
}

void ResizeInbox::refuse(std::string_view reason) {
  answer(reason);
}

void ResizeInbox::answer(std::string_view text) {
  if (!std::exchange(wanted_, std::nullopt)) return;
  try {
    replace_file(answer_to(request_), text, {.durable = false});
  } catch (const Error&) {
    return;  // The asker has a deadline of its own.
  }
}

}  // namespace limber::cli
