#include "support/cluster.hpp"

#include <fmt/format.h>

namespace limber::test {

Environment as_rank(int rank, int replicas, const std::filesystem::path& directory,
                    Environment environment) {
  environment.emplace("LIMBER_DIR", directory);
  environment.emplace("LIMBER_RANK", std::to_string(rank));
  environment.emplace("LIMBER_REPLICAS", std::to_string(replicas));
  return environment;
}

Cluster::Cluster(int replicas, const std::filesystem::path& directory, const Arguments& command,
                 const Environment& environment) {
  for (int rank = 0; rank < replicas; ++rank) {
    ranks_.push_back(
        std::make_unique<Process>(command, as_rank(rank, replicas, directory, environment)));
  }
}

Cluster::Cluster(int replicas, const std::filesystem::path& directory,
                 const std::function<int(int)>& main, const Environment& environment) {
  for (int rank = 0; rank < replicas; ++rank) {
    ranks_.push_back(std::make_unique<Process>([&] { return main(rank); },
                                               as_rank(rank, replicas, directory, environment)));
  }
}

testing::AssertionResult Cluster::all_exit_with(int status, int except) {
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == except) continue;
    if (const int actual = ranks_[rank]->wait(); actual != status) {
      return testing::AssertionFailure()
             << fmt::format("rank {} exited with {}, not {}\n{}", rank, actual, status, output());
    }
  }
  return testing::AssertionSuccess();
}

std::string Cluster::output() const {
  std::string text;
  for (int rank = 0; rank < size(); ++rank) {
    text += fmt::format("--- rank {}\n{}{}", rank, ranks_[rank]->out(), ranks_[rank]->err());
  }
  return text;
}

}  // namespace limber::test
