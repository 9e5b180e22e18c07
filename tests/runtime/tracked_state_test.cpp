#include "state/tracked_state.hpp"

#include <gtest/gtest.h>

#include <ostream>
#include <random>

namespace limber::test {
namespace {

TEST(StateBytes, AreExactWhenTheBufferHeldALongerOrShorterState) {
  std::mt19937 random(1);
  std::string source(300'000, '\0');
  for (char& byte : source) byte = static_cast<char>(random());

  std::string bytes;
  for (int round = 0; round < 200; ++round) {
    std::string expected;
    TrackedState state;
    state.save = [&](std::ostream& out) {
      for (int part = 0; part < 3; ++part) {
        const std::string_view piece =
            std::string_view(source).substr(random() % 1000, random() % 100'000);
        out << piece;
        out.put('|');
        expected.append(piece).push_back('|');
        EXPECT_EQ(out.tellp(), std::ssize(expected));
      }
    };
    state.write(bytes);
    ASSERT_TRUE(bytes == expected) << round;
  }
}

}  // namespace
}  // namespace limber::test
