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
    add("../include/limber/part/internal/lines.hpp", "");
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

TEST_F(Rooms, MayNotDefineOneTypeTwice) {
  add("low/share.hpp", "namespace limber {\nstruct Share {};\n}\n");
  add("high/share.hpp", "namespace limber::cuda {\nstruct Share {};\n}\n");
  EXPECT_EQ(check().status, 0);
  add("high/share.hpp", "namespace limber {\nstruct Share {};\n}\n");
  expect_refusal("limber::Share is defined in both");
}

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

TEST_F(Rooms, MayNotIncludeALaterOneThroughInternalHeaders) {
  add("../include/limber/part/internal/outer.hpp", "#include \"inner.hpp\"\n");
  add("../include/limber/part/internal/inner.hpp",
      "#include \"outer.hpp\"\n#include \"limber/part/internal/lines.hpp\"\n");
  add("low/bytes.cpp", "#include \"limber/part/internal/outer.hpp\"\n");
  expect_refusal(
      "low/bytes.cpp includes limber/part/internal/lines.hpp through "
      "limber/part/internal/outer.hpp, but high does not come before low");
}

TEST_F(Rooms, MayIncludeAnyPublicHeader) {
  add("../include/limber/part/lines.hpp", "");
  add("low/bytes.cpp", "#include \"limber/part/lines.hpp\"\n");
  const Outcome outcome = check();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(Rooms, AreClosedToOtherFolders) {
  for (const auto& [file, header] : {std::pair{"../../other/src/one.cpp", "high/words.hpp"},
                                     {"../../other/src/two.cpp", "../../part/src/low/bytes.hpp"},
                                     {"../adapter/src/three.cpp", "../../src/low/bytes.hpp"}}) {
    add(file, "#include \"" + std::string(header) + "\"\n");
    expect_refusal(std::filesystem::path(file).filename().string() + " includes " + header +
                   ", which is private to ");
  }
}

TEST_F(Rooms, MayNotIncludeAnotherFoldersSourceEvenFromMain) {
  add("../../other/src/secret.hpp", "");
  add("main.cpp", "#include \"../../other/src/secret.hpp\"\n");
  expect_refusal("main.cpp includes ../../other/src/secret.hpp, which is private to ");
}

TEST_F(Rooms, MustHoldEveryFile) {
  for (const std::string stray : {"stray.cpp", "unlisted/stray.hpp"}) {
    add(stray, "");
    expect_refusal("src/" + stray + " is in none of the rooms");
  }
}

}  // namespace
}  // namespace limber::test
