// The tutorial's commands print what it shows. docs_test.cpp checks its code.

#include <gmock/gmock.h>

#include <sstream>
#include <vector>

#include "support/process.hpp"
#include "support/scratch.hpp"

namespace limber::test {
namespace {

/// A command of a `console` block, and the lines under it.
struct Transcript {
  std::string command;
  std::string out;
  std::vector<std::string> log_excerpts;
};

std::vector<Transcript> transcripts_in(const std::string& page) {
  std::vector<Transcript> transcripts;
  std::istringstream lines(page);
  bool inside = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("```")) {
      inside = line == "```console";
    } else if (inside && line.starts_with("$ ")) {
      transcripts.push_back({.command = line.substr(2)});
    } else if (inside && line.starts_with("[rank ")) {
      transcripts.at(transcripts.size() - 1).log_excerpts.push_back(line);
    } else if (inside) {
      transcripts.at(transcripts.size() - 1).out += line + '\n';
    }
  }
  return transcripts;
}

// Matches a text that has the excerpt as a whole line, with anything in place of each ellipsis.
std::string pattern_of(std::string_view excerpt) {
  constexpr std::string_view kEllipsis = "…";
  std::string pattern = "(^|\n)";
  while (!excerpt.empty()) {
    if (excerpt.starts_with(kEllipsis)) {
      pattern += "[^\n]*";
      excerpt.remove_prefix(kEllipsis.size());
      continue;
    }
    if (excerpt.find_first_of(R"(\.[()*+?{|^$)") == 0) pattern += '\\';
    pattern += excerpt.front();
    excerpt.remove_prefix(1);
  }
  return pattern + '\n';
}

TEST(Tutorial, ShowsWhatEachCommandPrints) {
  const auto transcripts = transcripts_in(read_file(source_path("docs/tutorial.md")));
  EXPECT_GE(transcripts.size(), 8);
  const Scratch folder;
  const std::string programs = std::filesystem::path(program("limber")).parent_path();
  for (const Transcript& shown : transcripts) {
    SCOPED_TRACE(shown.command);
    const Outcome outcome =
        run_command({"/bin/sh", "-c", R"(cd "$0" && PATH="$1:$PATH" && )" + shown.command,
                     folder.path(), programs});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(outcome.out, shown.out);
    for (const std::string& excerpt : shown.log_excerpts) {
      EXPECT_THAT(outcome.err, testing::ContainsRegex(pattern_of(excerpt)));
    }
  }
}

}  // namespace
}  // namespace limber::test
