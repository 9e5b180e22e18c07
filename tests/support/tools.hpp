#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

namespace limber::test {

inline bool tools_are_required() {
  const char* value = std::getenv("LIMBER_REQUIRE_TOOLS");  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && std::string_view(value) == "1";
}

}  // namespace limber::test

/// Ends a test, or its SetUp, that lacks root or a program: as skipped, or with
/// LIMBER_REQUIRE_TOOLS=1 as failed, so that CI cannot pass by skipping.
#define LIMBER_NEEDS(available, what)                                                   \
  if (!(available)) {                                                                   \
    ASSERT_FALSE(::limber::test::tools_are_required()) << "this test needs " << (what); \
    GTEST_SKIP() << "needs " << (what);                                                 \
  }                                                                                     \
  static_assert(true)
