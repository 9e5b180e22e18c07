#include <gmock/gmock.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "support/process.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

using testing::HasSubstr;

class FashionMnist : public testing::Test {
 protected:
  void SetUp() override {
    LIMBER_NEEDS(std::filesystem::exists("/usr/share/datasets/fashion-mnist"),
                 "the package dataset-fashion-mnist");
  }

  [[nodiscard]] Arguments command(const std::string& job, int replicas,
                                  const Arguments& flags) const {
    Arguments words{program("limber"), "run",         "-n", std::to_string(replicas),
                    "--dir",           scratch / job, "--", program("fashion_mnist")};
    words.insert(words.end(), flags.begin(), flags.end());
    return words;
  }

  static nlohmann::json train(const Arguments& words) {
    Process trainer(words);
    EXPECT_EQ(trainer.wait(4 * kPatience), 0) << trainer.err();
    const std::string out = trainer.out();
    return nlohmann::json::parse(out.substr(out.rfind('{')));
  }

  Scratch scratch;
};

TEST_F(FashionMnist, ReachesTheAccuracyAtAFixedBatch) {
  const auto result = train(command("job", 1, {"--effective-epochs", "5"}));
  EXPECT_GE(result.at("accuracy").get<double>(), 0.875);
  EXPECT_EQ(result.at("steps"), 5 * 60000 / 32);
  EXPECT_EQ(result.at("test_samples"), 10000);
  EXPECT_EQ(result.at("batch_size"), 32);
}

TEST_F(FashionMnist, ReachesItAdaptingTooThroughAResize) {
  const Arguments flags{"--effective-epochs", "5", "--max-batch-size", "4096"};
  Process first(command("job", 1, flags));
  first.await_output("epoch 0: accuracy");
  first.signal(SIGTERM);
  ASSERT_EQ(first.wait(), 143) << first.err();
  EXPECT_THAT(first.err(), HasSubstr("batch size of \"train\" 32 -> 64"));

  const auto result = train(command("job", 2, flags));
  EXPECT_GE(result.at("accuracy").get<double>(), 0.875);
  EXPECT_LT(result.at("steps").get<int>(), 5 * 60000 / 32);
}

TEST_F(FashionMnist, EndsWithTheSameWeightsAfterPreemptionsFromOutside) {
  const Arguments flags{"--epochs",     "10", "--train-samples",        "2000",
                        "--batch-size", "50", "--max-local-batch-size", "16"};
  const auto unbroken = train(command("unbroken", 2, flags));
  int preemptions = 0;
  for (int status = 143; status == 143 && preemptions < 5;) {
    Process trainer(command("broken", 2, flags));
    trainer.await_output("accuracy");
    trainer.signal(SIGTERM);
    status = trainer.wait();
    ASSERT_THAT(status, testing::AnyOf(143, 0)) << trainer.err();  // it may be quicker than us
    if (status == 143) ++preemptions;
  }
  EXPECT_GE(preemptions, 2);
  const auto resumed = train(command("broken", 2, flags));
  EXPECT_EQ(resumed.at("weights_hash"), unbroken.at("weights_hash"));
  EXPECT_EQ(resumed.at("accuracy"), unbroken.at("accuracy"));
  EXPECT_EQ(resumed.at("samples"), 20000);
}

TEST_F(FashionMnist, RefusesBadArgumentsAndData) {
  write_file(scratch / "train-labels-idx1-ubyte", "these are not labels");
  const std::map<std::string, Arguments> mistakes = {
      {"batch_size is 0", {"--batch-size", "0", "--train-samples", "1"}},
      {"--train-samples is 60001", {"--train-samples", "60001"}},
      {"excludes", {"--epochs", "1", "--effective-epochs", "1"}},
      {"is not an IDX file", {"--data", scratch.path()}},
      {"cannot be opened", {"--data", scratch / "nowhere"}},
  };
  for (const auto& [message, flags] : mistakes) {
    const Outcome outcome = run_command(command("job", 1, flags));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

TEST(StreamExample, LearnsAFilesMeanByte) {
  const Scratch scratch;
  // Reading the start again, or one replica's part of each batch, gives a mean other than 100.
  // The file is long enough to learn it even at the largest batch.
  std::string bytes = std::string(1000, '\0') + std::string(1000, '\xc8');
  while (bytes.size() < 200'001) bytes += static_cast<char>(30 + 20 * (bytes.size() % 8));
  write_file(scratch / "data", bytes);
  const Outcome outcome = run_command({program("limber"), "run", "-n", "3", "--dir",
                                       scratch / "job", "--", program("stream"), scratch / "data"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  const std::string label = "200001 bytes, mean ";
  ASSERT_THAT(outcome.out, testing::StartsWith(label));
  EXPECT_NEAR(std::stod(outcome.out.substr(label.size())), 100, 1);
}

}  // namespace
}  // namespace limber::test
