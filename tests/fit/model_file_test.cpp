#include <gmock/gmock.h>

#include "limber/base/error.hpp"
#include "limber/fit/fit.hpp"
#include "support/scratch.hpp"

namespace limber {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string format1() {
  return test::read_file(test::source_path("tests/fit/model_format1.json"));
}

std::string edited(std::string_view from, std::string_view to) {
  std::string json = format1();
  return json.replace(json.find(from), from.size(), to);
}

// The figures were worked out apart from the library, from the formulas in docs/fitting.md.
TEST(ModelFile, FormatOneKeepsItsMeaning) {
  struct Case {
    Allocation allocation;
    std::int64_t local_bsz;
    double accum, optim, high;
  };
  const ThroughputModel model = decode_model(format1());
  for (const Case& c : {Case{{1, 1}, 8, 0.03415318, 0.03855318, 0.04283562},
                        Case{{1, 4}, 32, 0.04945601, 0.06250046, 0.06675131},
                        Case{{2, 8}, 64, 0.07534036, 0.34405058, 0.40339677},
                        Case{{3, 6}, 40, 0.05254491, 0.16833476, 0.19292302},
                        Case{{16, 64}, 256, 0.26935065, 0.46773964, 0.58311331}}) {
    EXPECT_NEAR(model.accum_step_time(c.allocation, c.local_bsz), c.accum, 1e-8);
    EXPECT_NEAR(model.optim_step_time(c.allocation, c.local_bsz), c.optim, 1e-8);
    const TimeInterval interval = model.optim_step_interval(c.allocation, c.local_bsz);
    EXPECT_NEAR(interval.high, c.high, 1e-8);
    EXPECT_NEAR(interval.low, c.optim * c.optim / c.high, 1e-7);
  }
  EXPECT_EQ(model.pollux().beta_n, 0.003);
  EXPECT_EQ(model.measured().max_replicas_per_node, 4);
}

TEST(ModelFile, RestoresEveryPredictionExactly) {
  const ProfileTable table{{{1, 1, 8}, {.optim_count = 30, .optim_step_time = 1}},
                           {{1, 1, 32}, {.optim_count = 30, .optim_step_time = 2.9}},
                           {{2, 6, 16}, {.optim_count = 30, .optim_step_time = 7}}};
  const ProfileTable one_node = {*table.begin(), {{1, 3, 8}, table.rbegin()->second}};
  for (const ThroughputModel& model :
       {fit_model(table).model, fit_model(one_node).model,
        fit_model(table, {.kind = ModelKind::kPollux}).model, decode_model(format1()),
        ThroughputModel(PolluxParameters{.alpha_c = 1})}) {
    const ThroughputModel copy = decode_model(encode_model(model));
    EXPECT_EQ(encode_model(copy), encode_model(model));
    for (const Allocation at : {Allocation{1, 1}, {2, 8}, {4, 12}, {9, 40}}) {
      EXPECT_EQ(copy.optim_step_time(at, 20), model.optim_step_time(at, 20));
      EXPECT_EQ(copy.optim_step_interval(at, 20).high, model.optim_step_interval(at, 20).high);
    }
  }
}

TEST(ModelFile, PolluxParametersAloneSufficeAndUnknownFieldsAreIgnored) {
  const ThroughputModel model = decode_model(R"({"type": "limber.model", "format": 1, "by": "me",
    "kind": "pollux", "pollux": {"alpha_c": 1, "beta_c": 1, "alpha_r": 4, "beta_r": 0,
                                 "alpha_n": 0, "beta_n": 0, "gamma": 2}})");
  EXPECT_DOUBLE_EQ(model.optim_step_time({1, 2}, 2), 5);
  EXPECT_EQ(model.terms().size(), 7);
}

TEST(ModelFile, ErrorsNameTheField) {
  const auto refuses = [](const std::string& json, const char* message) {
    EXPECT_THAT([&] { decode_model(json); }, ThrowsMessage<UsageError>(HasSubstr(message)));
  };
  refuses(edited("\"format\": 1", "\"format\": 3"), "format is 3, but must be at most 2: a newer");
  refuses(edited("\"format\": 1", "\"format\": 2"), "terms.crowding_compute is missing");
  refuses(edited("limber.model", "other"), "type is \"other\"");
  refuses(edited("\"default\"", "3"), "kind is 3");
  refuses(edited("tree_time", "tree"), "terms.tree_time is missing");
  refuses(edited("1.5", "11"), "pollux.gamma is 11, but must be a number from 1 to 10");
  refuses(edited("0.004", "null"), "terms.update_time is null");
  refuses(edited("64,", "-64,"), "corrections.batches[1].local_bsz is -64");
  refuses(edited("0.02, \"beta_c\": 0.001", "0, \"beta_c\": 0"), "alpha_c + beta_c is 0");
  refuses(edited("0.004", "1e999"), "too large");
  refuses(format1().substr(0, 100), "not valid JSON at byte 101");
  refuses("[1]", "the model is [1], but must be an object");
  refuses(std::string(100'000, '['), "depth of nesting");
}

TEST(Model, RefusesImpossibleParametersAndQuestions) {
  EXPECT_THAT([] { ThroughputModel(PolluxParameters{.beta_n = -1}); },
              ThrowsMessage<UsageError>(HasSubstr("beta_n is -1")));
  const ThroughputModel model(PolluxParameters{.alpha_c = 1});
  EXPECT_THAT([&] { return model.optim_step_time({}, 0); },
              ThrowsMessage<UsageError>(HasSubstr("local_bsz is 0")));
}

}  // namespace
}  // namespace limber
