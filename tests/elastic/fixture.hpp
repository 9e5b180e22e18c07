#pragma once

#include <list>

#include "cluster/fixtures.hpp"
#include "cluster/hosts.hpp"
#include "faults/fixture.hpp"
#include "limber/runtime/internal/elastic_roster.hpp"

namespace limber::test {

using testing::ElementsAre;

/// The process's LIMBER_RANK, which stays while its rank in the job changes.
inline int launch_rank() {
  return std::stoi(std::getenv("LIMBER_RANK"));
}

/// A job of forks that train the ledger until let_finish(). They are numbered as they are started.
class Elastic : public Faults {
 protected:
  void launch(int replicas, int least, int most) {
    settings["LIMBER_ELASTIC_MIN_REPLICAS"] = std::to_string(least);
    settings["LIMBER_ELASTIC_MAX_REPLICAS"] = std::to_string(most);
    for (int rank = 0; rank < replicas; ++rank) add(as_rank(rank, replicas, directory, settings));
  }

  Process& join(Environment own = {}) {
    own.insert(settings.begin(), settings.end());
    const int number = static_cast<int>(processes.size());
    return add(as_rank(number, 1, directory, own));
  }

  Process& process(int number) { return *std::next(processes.begin(), number); }

  /// The members' numbers, by rank.
  [[nodiscard]] std::vector<int> members() const {
    std::vector<int> numbers;
    const auto roster = read_elastic_status(directory).roster;
    for (const Member& member : roster.value_or(ElasticRoster()).members) {
      numbers.push_back(member.launch_rank);
    }
    return numbers;
  }

  /// Until that group has trained a whole epoch.
  testing::AssertionResult trains_on(const std::vector<int>& numbers) {
    const auto audits = [&] { return count_of(process(numbers[0]).out(), "audited"); };
    int before = 0;
    std::uint64_t seen = 0;
    const bool trained = eventually([&] {
      const std::uint64_t generation = read_elastic_status(directory).generation;
      if (std::exchange(seen, generation) != generation) before = audits();
      return !process(numbers[0]).running() || (audits() >= before + 2 && members() == numbers);
    });
    if (trained && members() == numbers) return testing::AssertionSuccess();
    return testing::AssertionFailure() << testing::PrintToString(members()) << output();
  }

  /// Expects those processes to train on, and to finish without having read a checkpoint.
  void expect_to_finish_on(const std::vector<int>& numbers) {
    ASSERT_TRUE(trains_on(numbers));
    let_finish();
    for (const int number : numbers) EXPECT_EQ(process(number).wait(), 0) << output();
    EXPECT_THAT(process(numbers[0]).out(), HasSubstr(R"("applied")"));
    EXPECT_THAT(output(), Not(HasSubstr("resuming after")));
  }

  void let_finish() const { write_file(scratch / "finish", ""); }

  [[nodiscard]] std::string output() const {
    std::string all;
    for (const Process& each : processes) all += "\n---\n" + each.err();
    return all;
  }

  /// Runs `action` once, in the process of that number.
  void once_at(Place place, int number, std::int64_t steps, const std::function<void()>& action) {
    hooks.emplace_back([=, done = false](const Moment& moment) mutable {
      const bool there = moment.place == place && moment.job.steps() == steps;
      if (there && launch_rank() == number && !std::exchange(done, true)) action();
    });
  }

  void train(Job& job) {
    LedgerOptions own = options;
    own.at = [&](const Moment& moment) {
      for (const Hook& hook : hooks) hook(moment);
      if (moment.place != Place::kEpochEnd) return;
      if (job.group().broadcast(exists(scratch / "finish"))) job.finish("asked to");
    };
    train_ledger(job, own);
  }

  LedgerOptions options{.epochs = 1'000'000};
  std::vector<Hook> hooks;
  Trainer trainer = [this](Job& job) { train(job); };
  std::function<void()> before_run = [] {};
  Environment settings;
  std::list<Process> processes;

 private:
  Process& add(const Environment& environment) {
    return processes.emplace_back(
        [&] {
          before_run();
          return run(trainer);
        },
        environment);
  }
};

}  // namespace limber::test
