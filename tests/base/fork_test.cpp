// The tests' own support, on which every expectation inside a rank depends.

#include <gtest/gtest-spi.h>

#include <csignal>

#include "support/process.hpp"

namespace limber::test {
namespace {

TEST(Fork, FailsTheTestThoughItIsKilledAfterItsFailure) {
  const auto fail_and_die = [] {
    ADD_FAILURE() << "a wrong sum";
    return std::raise(SIGKILL);
  };
  std::optional<Process> fork(std::in_place, fail_and_die, Environment());
  EXPECT_EQ(fork->wait(), -SIGKILL);
  EXPECT_NONFATAL_FAILURE(fork.reset(), "a wrong sum");
}

}  // namespace
}  // namespace limber::test
