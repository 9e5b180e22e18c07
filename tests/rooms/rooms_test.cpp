// scripts/check-rooms, on a small tree of two rooms.

#include <gmock/gmock.h>

#include "support/process.hpp"

namespace limber::test {
namespace {

class Rooms : public testing::Test {
 protected:
  Rooms() {
    add("rooms.txt", "low   Comes first\nhigh  Comes second\n");
    add("low/bytes.hpp", "#include <string>\n");
    add("low/bytes.cpp", "#include \"bytes.hpp\"\n");
    add("high/words.hpp", "#include \"low/bytes.hpp\"\n");
    add("high/lines.cpp", "#include \"limber/part/internal/lines.hpp\"\n");
  }

  void add(std::string_view name, std::string_view contents) const {
    const std::filesystem::path file = root_ / "part/src" / name;
    create_directories(file.parent_path());
    write_file(file, contents);
  }

  [[nodiscard]] Outcome check() const {
    return run_command({source_path("scripts/check-rooms"), root_.path()});
  }

  void expect_refusal(const std::string& fault) const {
    const Outcome outcome = check();
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, testing::HasSubstr(fault));
  }

 private:
  Scratch root_;
};

TEST_F(Rooms, MayIncludeThemselvesAndThoseBefore) {
  const Outcome outcome = check();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(Rooms, MayNotIncludeALaterOneByAnyPath) {
  for (const std::string header :
       {"high/words.hpp", "../high/words.hpp", "limber/part/internal/lines.hpp"}) {
    add("low/bytes.cpp", "#include \"" + header + "\"\n");
    expect_refusal("low/bytes.cpp includes " + header + ", but high does not come before low");
  }
}

TEST_F(Rooms, MustHoldEveryFile) {
  for (const std::string stray : {"stray.cpp", "unlisted/stray.hpp"}) {
    add(stray, "");
    expect_refusal("src/" + stray + " is in none of the rooms");
  }
}

}  // namespace
}  // namespace limber::test
