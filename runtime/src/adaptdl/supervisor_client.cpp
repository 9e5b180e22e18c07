#include "adaptdl/supervisor_client.hpp"

#include <algorithm>
#include <future>
#include <nlohmann/json.hpp>
#include <thread>

namespace limber {
namespace {

constexpr unsigned kOk = 200;
constexpr unsigned kAskAgain = 408;

constexpr int kLongPollSeconds = 30;
constexpr Seconds kReplySlack{5};
constexpr Seconds kOptionalPatience{0.25};
constexpr Seconds kPauseAfterTimeout{0.01};
constexpr Seconds kMaxPause{2};
constexpr std::chrono::milliseconds kCheckInterval{2};

// Nothing while some pod has no address yet.
std::optional<std::string> ask_for_rank_0(const SupervisorClient& supervisor) {
  const HttpReply reply =
      exchange(supervisor.url, {.method = "GET",
                                .target = fmt::format("/discover/{}/{}?timeout={}", supervisor.job,
                                                      supervisor.group, kLongPollSeconds),
                                .timeout = Seconds(kLongPollSeconds) + kReplySlack});
  if (reply.status == kAskAgain) return std::nullopt;
  if (reply.status != kOk) throw Error(fmt::format("it answered {}", reply.status));
  const auto addresses = nlohmann::json::parse(reply.body, nullptr, /*allow_exceptions=*/false);
  if (!addresses.is_array() || addresses.empty() || !addresses.front().is_string()) {
    throw Error("its answer is not a list of addresses");
  }
  return addresses.front().get<std::string>();
}

// On a thread that can be left behind, since the look-up of a name cannot be interrupted.
std::future<std::optional<std::string>> ask_after(Seconds pause,
                                                  const SupervisorClient& supervisor) {
  std::packaged_task<std::optional<std::string>()> task([pause, supervisor] {
    std::this_thread::sleep_for(pause);
    return ask_for_rank_0(supervisor);
  });
  auto answer = task.get_future();
  std::thread(std::move(task)).detach();
  return answer;
}

struct Discovery {
  std::optional<std::string> host;
  std::string obstacle = "it did not answer";
};

Discovery discover(const SupervisorClient& supervisor, const GroupOptions& launch, bool required) {
  const auto deadline = deadline_after(required ? launch.timeouts.start : kOptionalPatience);
  Discovery found;
  Seconds pause{0};
  auto answer = ask_after(pause, supervisor);
  while (Clock::now() < deadline && !launch.cancelled()) {
    if (answer.wait_for(kCheckInterval) != std::future_status::ready) continue;
    try {
      found.host = answer.get();
      if (found.host) break;
      found.obstacle = "some pods have not started";
    } catch (const Error& error) {
      found.obstacle = error.what();
      if (!required) break;
    }
    pause = std::min(2 * pause + kPauseAfterTimeout, kMaxPause);
    answer = ask_after(pause, supervisor);
  }
  return found;
}

}  // namespace

std::optional<SupervisorClient> read_supervisor(const Variables& variables) {
  const auto url = lookup(variables, "ADAPTDL_SUPERVISOR_URL");
  if (!url) return std::nullopt;
  const auto job = lookup(variables, "ADAPTDL_JOB_ID");
  require(job.has_value(), "ADAPTDL_JOB_ID", "unset", "be set with ADAPTDL_SUPERVISOR_URL");
  return SupervisorClient{
      .url = parse_http_url("ADAPTDL_SUPERVISOR_URL", *url),
      .job = escape_path(job.value_or("")),
      .group = parse_number<int>("ADAPTDL_NUM_RESTARTS",
                                 lookup(variables, "ADAPTDL_NUM_RESTARTS").value_or("0"))};
}

void discover_rank_0(const std::optional<SupervisorClient>& supervisor, GroupOptions& launch,
                     const Logger& log) {
  if (launch.coordinator && launch.coordinator->token.empty() && launch.rank == 0) {
    log.warn("with neither a job directory nor LIMBER_TOKEN, whoever can reach port {} can join",
             launch.coordinator->port);
  }
  if (!supervisor) return;
  if (!launch.coordinator) {
    if (launch.rank == 0) return;
    const Discovery found = discover(*supervisor, launch, /*required=*/false);
    if (found.host) {
      launch.coordinator = Coordinator{.host = *found.host};
    } else {
      log.debug("finding rank 0 without the supervisor: {}", found.obstacle);
    }
  } else if (launch.coordinator->host.empty()) {
    const Discovery found = discover(*supervisor, launch, /*required=*/true);
    if (launch.cancelled() && !found.host) {
      throw GroupFailure(GroupFailure::Kind::kCancelled,
                         "told to stop while waiting for the supervisor");
    }
    if (!found.host) {
      throw GroupFailure(
          GroupFailure::Kind::kPeerLost,
          fmt::format("the supervisor at {} did not name rank 0 within {} s: {}",
                      supervisor->url.authority, launch.timeouts.start.count(), found.obstacle));
    }
    launch.coordinator->host = *found.host;
  }
}

void put_hints(const SupervisorClient& supervisor, const std::string& json) {
  const HttpReply reply = exchange(
      supervisor.url, {.method = "PUT", .target = "/hints/" + supervisor.job, .json = json});
  if (reply.status / 100 != kOk / 100) throw Error(fmt::format("it answered {}", reply.status));
}

int exit_code_under(const std::optional<SupervisorClient>& supervisor, int code) {
  return supervisor && code == exit_code::kRestart ? exit_code::kStopped : code;
}

}  // namespace limber
