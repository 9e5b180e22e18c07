// Hints, and life under AdaptDL's scheduler.

#include <csignal>
#include <nlohmann/json.hpp>
#include <sstream>

#include "adaptdl/hints.hpp"
#include "adaptdl/http_client.hpp"
#include "adaptdl/supervisor_client.hpp"
#include "cluster/fixtures.hpp"
#include "cluster/hosts.hpp"

namespace limber::test {
namespace {

using nlohmann::json;
using testing::ThrowsMessage;

void expect_valid(const json& hints) {
  SCOPED_TRACE(hints.dump());
  EXPECT_TRUE(hints.at("initBatchSize").is_number_integer());
  EXPECT_TRUE(hints.at("maxBatchSize").is_null() ||
              hints.at("maxBatchSize") >= hints.at("initBatchSize"));
  EXPECT_TRUE(hints.at("localBszBounds").is_null() || hints.at("localBszBounds").size() == 2);
  EXPECT_GE(hints.at("maxProfiledReplicas").get<int>(), 1);
  EXPECT_TRUE(hints.at("gradientAccumulation").is_boolean());
  if (hints.contains("gradParams")) {
    const double norm = hints["gradParams"].at("norm");
    const double var = hints["gradParams"].at("var");
    EXPECT_TRUE(norm >= 0 && var >= 0 && norm + var > 0);
  }
  if (hints.contains("perfParams")) {
    EXPECT_EQ(hints["perfParams"].size(), 7);
    for (const char* name : {"alpha_c", "beta_c", "alpha_n", "beta_n", "alpha_r", "beta_r"}) {
      EXPECT_GT(hints["perfParams"].at(name).get<double>(), 0);
    }
    const double gamma = hints["perfParams"].at("gamma");
    EXPECT_TRUE(gamma >= 1 && gamma <= 10);
  }
}

TEST(Hints, CarryTheModelAndTheNoiseAtTheInitialBatch) {
  ProfileTable profile;
  for (const int nodes : {1, 2, 4}) {
    for (const int size : {16, 64, 256}) {
      const double sync = nodes == 1 ? 0 : 0.2;
      profile[{nodes, nodes, size}] = {.optim_count = 100,
                                       .optim_step_time = 100 * (0.01 + 0.001 * size + sync),
                                       .optim_sync_time = 100 * sync};
    }
  }
  const LoaderRecord loader{
      .batch_size = 128,
      .initial_batch_size = 64,
      .reference_batch_size = 32,
      .max_batch_size = 1024,
      .max_local_batch_size = 256,
      .noise = {.grad_sqr_sum = 6, .sample_var_sum = 1280, .weight = 2, .observations = 2}};
  const json hints = json::parse(encode_hints(profile, loader, 8));
  expect_valid(hints);
  EXPECT_EQ(hints.at("initBatchSize"), 64);
  EXPECT_EQ(hints.at("maxBatchSize"), 1024);
  EXPECT_EQ(hints.at("localBszBounds"), json({1, 256}));
  EXPECT_EQ(hints.at("maxProfiledReplicas"), 4);
  EXPECT_EQ(hints.at("gradParams"), json({{"norm", 3}, {"var", 10}}));
  const json& performance = hints.at("perfParams");
  EXPECT_NEAR(performance.at("beta_c"), 0.001, 0.0001);
  EXPECT_NEAR(performance.at("alpha_n"), 0.2, 0.02);
  EXPECT_EQ(performance.at("alpha_r"), performance.at("alpha_n"));
}

// Compute takes 10 ms and 1 ms a sample, and each further replica adds 5 ms.
ProfileTable on_one_node(std::initializer_list<int> counts) {
  ProfileTable profile;
  for (const int replicas : counts) {
    for (const int size : {16, 64, 256}) {
      const double sync = 0.005 * (replicas - 1);
      profile[{1, replicas, size}] = {.optim_count = 100,
                                      .optim_step_time = 100 * (0.01 + 0.001 * size + sync),
                                      .optim_sync_time = 100 * sync};
    }
  }
  return profile;
}

TEST(Hints, AreHopefulAboutWhatWasNeverMeasured) {
  const auto performance = [](const ProfileTable& profile) {
    const json hints = json::parse(encode_hints(profile, {.initial_batch_size = 64}, 1));
    expect_valid(hints);
    return hints.at("perfParams");
  };
  const json alone = performance(on_one_node({1}));
  for (const char* name : {"alpha_n", "beta_n", "alpha_r", "beta_r"}) EXPECT_EQ(alone[name], 1e-8);

  const json pair = performance(on_one_node({1, 2}));
  EXPECT_GT(pair["alpha_r"], 0.004);
  EXPECT_EQ(pair["alpha_n"], pair["alpha_r"]);
  EXPECT_EQ(pair["beta_n"], 1e-8);

  ProfileTable profile = on_one_node({1, 2, 4});
  const json node = performance(profile);
  EXPECT_NEAR(node["beta_r"], 0.005, 0.001);
  EXPECT_EQ(node["alpha_n"], node["alpha_r"]);
  EXPECT_EQ(node["beta_n"], node["beta_r"]);

  profile[{2, 8, 64}] = {.optim_count = 100, .optim_step_time = 57.4, .optim_sync_time = 50};
  const json two_nodes = performance(profile);
  EXPECT_NEAR(two_nodes["alpha_n"], 0.5, 0.05);
  EXPECT_EQ(two_nodes["beta_n"], 1e-8);
}

TEST(Hints, TellWhatTheControllerGoesBy) {
  JobRecord record{.profile = on_one_node({1}), .costs = {.steadied_rows = on_one_node({1})}};
  record.profile[{1, 1, 64}].optim_step_time *= 3;  // the machine had slowed down
  record.profile[{1, 1, 256}].optim_step_time *= 3;
  const Scratch scratch;
  Hints hints;
  hints.begin(scratch.path(), {}, 1, {});
  hints.observe(
      record,
      {.dataset_size = 500, .initial_batch_size = 16, .max_batch_size = 4096, .memory_cap = 128},
      Clock::now());
  ASSERT_TRUE(eventually([&] { return std::filesystem::exists(scratch / "hints.json"); }));
  const json written = json::parse(read_file(scratch / "hints.json"));
  EXPECT_NEAR(written["perfParams"]["beta_c"], 0.001, 0.0001);
  EXPECT_EQ(written["maxBatchSize"], 500);
  EXPECT_EQ(written["localBszBounds"], json({1, 128}));
}

TEST(Hints, OmitWhatIsUnknownOrNotFinite) {
  LoaderRecord loader{.batch_size = 8, .initial_batch_size = 8, .reference_batch_size = 8};
  for (const double sum : {0.0, std::numeric_limits<double>::infinity()}) {
    loader.noise = {.grad_sqr_sum = sum, .weight = 1};
    const json hints = json::parse(encode_hints({}, loader, 2));
    expect_valid(hints);
    EXPECT_FALSE(hints.contains("gradParams") || hints.contains("perfParams"));
  }
}

TEST(Http, ReadsUrlsAndEscapesPaths) {
  const HttpUrl url = parse_http_url("URL", "http://[fd00::1]:8080/api/");
  EXPECT_THAT((Arguments{url.host, url.port, url.path}),
              testing::ElementsAre("fd00::1", "8080", "/api"));
  EXPECT_EQ(parse_http_url("URL", "http://supervisor").port, "80");
  for (const char* bad : {"https://a", "a:80", "http://", "http://:1", "http://a:0", "http://a:x",
                          "http://a:70000", "http://a/b c", "http://a\r\nb"}) {
    EXPECT_THAT([&] { parse_http_url("URL", bad); }, ThrowsMessage<UsageError>(HasSubstr("URL is")))
        << bad;
  }
  EXPECT_EQ(escape_path("team/a b?\n"), "team/a%20b%3F%0A");
}

class Adaptdl : public ClusterTest {
 protected:
  /// `place` goes before the supervisor's command.
  void start_supervisor(const Arguments& arguments, const Arguments& place = {}) {
    supervisor_ = std::make_unique<Process>(
        place + Arguments{"python3", source_path("tests/cluster/supervisor.py")} + arguments);
    supervisor_->await_output("/\n");
    url = supervisor_->out().substr(0, supervisor_->out().find('\n'));
  }

  [[nodiscard]] std::unique_ptr<Process> start_pod(int rank, const Arguments& command,
                                                   Environment environment = {}) const {
    environment.insert({{"ADAPTDL_JOB_ID", "team/job"},
                        {"ADAPTDL_REPLICA_RANK", std::to_string(rank)},
                        {"ADAPTDL_NUM_REPLICAS", "2"},
                        {"ADAPTDL_NUM_RESTARTS", "3"},
                        {"ADAPTDL_MASTER_PORT", "47003"},
                        {"ADAPTDL_SUPERVISOR_URL", url},
                        {"ADAPTDL_CHECKPOINT_PATH", directory}});
    return std::make_unique<Process>(command, environment);
  }

  [[nodiscard]] std::vector<json> requests(std::string_view route) const {
    std::vector<json> found;
    std::istringstream lines(supervisor_->out());
    for (std::string line; std::getline(lines, line) && !lines.eof();) {
      if (line.find(route) != std::string::npos) found.push_back(json::parse(line));
    }
    return found;
  }

  static bool is_whole(const json& hints) {
    return hints.contains("perfParams") && hints.contains("gradParams");
  }

  [[nodiscard]] json hints_file() const {
    const std::string text = read_file(directory / "hints.json");
    return text.empty() ? json() : json::parse(text);
  }

  std::string url;

 private:
  std::unique_ptr<Process> supervisor_;
};

TEST_F(Adaptdl, TheExampleSendsWholeHintsAndIsRescaled) {
  start_supervisor({"up", "127.0.0.1", "127.0.0.1"});
  const Arguments adaptive{"--max-batch-size", "256", "--max-local-batch-size", "100"};
  const auto first = start_pod(0, example(kEndless) + adaptive);
  const auto second = start_pod(1, example(kEndless) + adaptive);
  ASSERT_TRUE(eventually([&] {
    const std::vector<json> sent = requests("/hints");
    return !sent.empty() && is_whole(sent.back().at("hints"));
  })) << first->err();
  for (Process* pod : {first.get(), second.get()}) pod->signal(SIGTERM);
  for (Process* pod : {first.get(), second.get()}) EXPECT_EQ(pod->wait(), exit_code::kStopped);

  for (const json& request : requests("/hints")) {
    EXPECT_EQ(request.at("status"), 200);
    expect_valid(request.at("hints"));
    EXPECT_EQ(request.at("hints").at("maxBatchSize"), 256);
    EXPECT_EQ(request.at("hints").at("maxProfiledReplicas"), 2);
  }
  EXPECT_FALSE(requests("/discover/team/job/3?timeout=").empty());

  const int epochs = saved().epoch + 1;
  const auto alone = start_pod(0, example(epochs) + adaptive, {{"ADAPTDL_NUM_REPLICAS", "1"}});
  EXPECT_EQ(alone->wait(), 0) << alone->err();
  EXPECT_EQ(saved().samples, epochs * kExampleSamples);
}

TEST_F(Adaptdl, WithoutADirectoryPodsMeetThroughDiscovery) {
  LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
  const Hosts hosts(1);  // so that the port is free
  start_supervisor({"up", "10.0.0.1", "10.0.0.1"}, hosts.on(0));
  let_finish();
  const Environment no_directory{{"ADAPTDL_CHECKPOINT_PATH", ""}};
  const auto second = start_pod(1, hosts.on(0) + ledger(), no_directory);
  const auto first = start_pod(0, hosts.on(0) + ledger(), no_directory);
  EXPECT_EQ(first->wait(), 0) << first->err();
  EXPECT_EQ(second->wait(), 0) << second->err();
  EXPECT_THAT(first->err(), HasSubstr("whoever can reach port 47003 can join"));
  std::multiset<int> statuses;
  for (const json& request : requests("/discover"))
    statuses.insert(request.at("status").get<int>());
  EXPECT_THAT(statuses, testing::ElementsAre(200, 200, 408, 408));
}

TEST_F(Adaptdl, DiscoveryEndsAtTheDeadlineOrAStop) {
  start_supervisor({"silent"});
  const auto stopped = start_pod(1, ledger(), {{"ADAPTDL_CHECKPOINT_PATH", ""}});
  ASSERT_TRUE(eventually([&] { return !requests("/discover").empty(); }));
  stopped->signal(SIGTERM);
  EXPECT_EQ(stopped->wait(Seconds(20)), exit_code::kStopped);
  EXPECT_THAT(stopped->err(), HasSubstr("told to stop"));

  const auto late =
      start_pod(1, ledger(), {{"ADAPTDL_CHECKPOINT_PATH", ""}, {"LIMBER_TIMEOUT_START", "0.2"}});
  EXPECT_EQ(late->wait(Seconds(20)), exit_code::kStopped);
  EXPECT_THAT(late->err(), HasSubstr("did not name rank 0 within 0.2 s"));
}

TEST_F(Adaptdl, TrainingNeedsNoSupervisor) {
  for (const std::string mode : {"down", "silent"}) {
    std::filesystem::remove_all(directory);
    start_supervisor({mode});
    const auto first = start_pod(0, ledger());
    const auto second = start_pod(1, ledger());
    ASSERT_TRUE(eventually([&] { return is_whole(hints_file()); })) << first->err();
    expect_valid(hints_file());
    if (mode == "down") first->await_output("cannot send hints");
    second->signal(SIGTERM);
    EXPECT_EQ(first->wait(), exit_code::kStopped);
    EXPECT_LE(count_of(first->err(), "cannot send hints"), 1);
  }
}

TEST_F(Adaptdl, TheSurvivorOfALostPodDoesNotFailTheJob) {
  start_supervisor({"up", "127.0.0.1", "127.0.0.1"});
  const auto first = start_pod(0, ledger());
  const auto second = start_pod(1, ledger());
  first->await_output("audited");
  second->signal(SIGKILL);
  EXPECT_EQ(first->wait(), exit_code::kStopped);
  EXPECT_GT(saved().step, 0);
}

TEST_F(Adaptdl, BadRepliesAreErrors) {
  const std::map<std::string, std::string> cases{{"down", "refused"},
                                                 {"silent", "timed out"},
                                                 {"babbling", "bad version"},
                                                 {"endless", "limit"}};
  for (const auto& [mode, reason] : cases) {
    start_supervisor({mode});
    const HttpRequest request{
        .method = "GET", .target = "/", .timeout = mode == "silent" ? Seconds(0.1) : kPatience};
    EXPECT_THAT([&] { exchange(parse_http_url("URL", url), request); },
                ThrowsMessage<Error>(HasSubstr(reason)));
  }
}

TEST_F(Adaptdl, AnyJobWritesTheHintsFile) {
  Cluster ranks(2, directory, ledger());
  ASSERT_TRUE(eventually([&] { return is_whole(hints_file()); })) << ranks.output();
  expect_valid(hints_file());
}

}  // namespace
}  // namespace limber::test
