#include <gmock/gmock.h>

#include <cmath>
#include <sstream>

#include "support/process.hpp"

namespace limber::test {
namespace {

using testing::HasSubstr;

// The entropy of the held-out lines under their own frequencies, which no model without context
// can beat. The text must be ASCII with no trailing blanks.
double held_out_unigram_bits(const std::string& text) {
  std::map<char, double> counts;
  double total = 0;
  std::istringstream lines(text);
  int kept = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.empty() || ++kept % 10 != 0) continue;
    for (const char character : line + '\n') ++counts[character], ++total;
  }
  double bits = 0;
  for (const auto& [character, count] : counts) bits -= count / total * std::log2(count / total);
  return bits;
}

double held_out_bits(const Outcome& outcome) {
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  const std::string label = "held out: ";
  return std::stod(outcome.out.substr(outcome.out.find(label)).substr(label.size()));
}

class CharLm : public testing::Test {
 protected:
  [[nodiscard]] Outcome train(const std::string& job, int replicas, const Arguments& flags,
                              const Environment& environment = {}) const {
    Arguments words{program("limber"), "run",         "-n", std::to_string(replicas),
                    "--dir",           scratch / job, "--", program("char_lm")};
    words.insert(words.end(), flags.begin(), flags.end());
    return run_command(words, environment);
  }

  Scratch scratch;
  std::string license = source_path("LICENSE");
};

TEST_F(CharLm, BeatsTheUnigramEntropyAdaptingThroughAResize) {
  const Arguments flags{license, "--effective-epochs", "6", "--max-batch-size", "32"};
  const double early = held_out_bits(train("job", 1, flags, {{"LIMBER_LIMIT_STEPS", "10"}}));
  const Outcome resumed = train("job", 2, flags);
  EXPECT_THAT(resumed.err, HasSubstr("resuming after step 10"));
  EXPECT_LT(held_out_bits(resumed), early);
  EXPECT_LT(held_out_bits(resumed), held_out_unigram_bits(read_file(license)) - 0.5);
  EXPECT_THAT(resumed.out, HasSubstr("\nsample: "));
}

// Without step.set_weight, a micro-batch of short lines would count as much as one of long lines.
TEST_F(CharLm, ReachesTheSameLossHoweverTheBatchIsSplit) {
  Arguments flags{license, "--effective-epochs", "2", "--batch-size", "10"};
  const double whole = held_out_bits(train("whole", 1, flags));
  flags.insert(flags.end(), {"--max-local-batch-size", "2"});
  EXPECT_NEAR(held_out_bits(train("split", 3, flags)), whole, 1e-4);
}

TEST_F(CharLm, ReadsCharactersRatherThanBytesOrLineEnds) {
  std::string text = "\xEF\xBB\xBF";
  for (int line = 0; line < 20; ++line) text += "naïve 日本語\r\n\r\n";
  write_file(scratch / "text", text);
  const Outcome outcome = train("job", 1, {scratch / "text", "--effective-epochs", "50"});
  EXPECT_THAT(outcome.out, testing::EndsWith("sample: naïve 日本語\n")) << outcome.err;
}

TEST_F(CharLm, RefusesFilesThatItCannotTrainOn) {
  write_file(scratch / "empty", "");
  write_file(scratch / "short", "one\n \ntwo\n");
  write_file(scratch / "latin-1", "tea\ncaf\xE9 noir\n");
  write_file(scratch / "binary", std::string(100, '\0'));
  const std::map<std::string, std::string> reasons = {
      {"missing", "No such file"},
      {".", "it is not a regular file"},
      {"empty", "at least 10 lines of text, to hold one out, but has 0"},
      {"short", "but has 2"},
      {"latin-1", "line 2 has the byte 0xe9"},
      {"binary", "line 1 has the byte 0x00"},
  };
  for (const auto& [name, reason] : reasons) {
    const Outcome outcome = train("job", 1, {scratch / name});
    EXPECT_EQ(outcome.status, 2) << name;
    EXPECT_THAT(outcome.err, HasSubstr(reason));
  }
}

TEST_F(CharLm, RefusesToResumeWithAnotherAlphabetAndLosesNothing) {
  const Arguments flags{license, "--effective-epochs", "1"};
  const double before = held_out_bits(train("job", 1, flags));

  std::string edited = read_file(license);
  write_file(scratch / "edited", edited.replace(edited.find("Apache"), 1, "Ä"));
  const Outcome refused = train("job", 1, {scratch / "edited"});
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, HasSubstr("this job began on another text"));

  const Outcome resumed = train("job", 1, flags);
  EXPECT_THAT(resumed.err, HasSubstr("resuming after"));
  EXPECT_EQ(held_out_bits(resumed), before);
}

TEST_F(CharLm, ForgettingTheDashesShowsWhereTheyGo) {
  const Outcome outcome = run_command({program("limber"), "run", "--dir", scratch / "job",
                                       program("char_lm"), license, "--batch-size", "4"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, testing::ContainsRegex("limber run .* -- "));
}

}  // namespace
}  // namespace limber::test
