// The steps that a lone replica splits in two, to measure the gradient noise.

#include <set>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

class Halving : public JobTest {
 protected:
  /// The sizes of the micro-batches of 200 steps' worth of samples, as a set.
  std::set<int> sizes_with(const LoaderOptions& options) {
    start_another_job();
    EXPECT_TRUE(launch(1, 0, [&](Job& job) {
      const Indices data{200 * options.batch_size};
      DataLoader train(job, "train", data, options);
      Gradients gradients(job, 1);
      for (auto& step : train) {
        job.log("size {}", step.size());
        gradients.span()[0] = 1;
        std::ignore = step.reduce(gradients);
      }
    }));
    std::set<int> sizes;
    for (const std::string& size : printed_after("\nsize ")) sizes.insert(std::stoi(size));
    return sizes;
  }

  [[nodiscard]] bool measured() const { return saved().loaders.at("train").noise.observations > 0; }
};

TEST_F(Halving, LeavesATrainerWithFixedShapesAlone) {
  for (const std::int64_t size : {2, 3, 8}) {
    EXPECT_THAT(sizes_with({.batch_size = size}), ElementsAre(size));
  }
  EXPECT_THAT(sizes_with({.batch_size = 8, .max_local_batch_size = 4, .reference_batch_size = 2}),
              ElementsAre(4));
  EXPECT_TRUE(measured());
}

TEST_F(Halving, GivesBatchNormNoLoneSample) {
  EXPECT_THAT(sizes_with({.batch_size = 5, .reference_batch_size = 2}), ElementsAre(2, 3, 5));
  EXPECT_TRUE(measured());
  EXPECT_THAT(sizes_with({.batch_size = 2, .max_batch_size = 4}), ElementsAre(2, 4));
  EXPECT_TRUE(measured());
  EXPECT_THAT(sizes_with({.batch_size = 3, .reference_batch_size = 2}), ElementsAre(3));
  EXPECT_THAT(output, HasSubstr("cannot measure the gradient noise"));
  EXPECT_THAT(sizes_with({.batch_size = 2, .reference_batch_size = 1}), ElementsAre(1, 2));
}

TEST_F(Halving, IsNamedIfTheTrainerThrowsInIt) {
  for (const bool in_half : {true, false}) {
    ASSERT_TRUE(launch(1, 1, [in_half](Job& job) {
      const Indices data{800};
      DataLoader train(job, "train", data, {.batch_size = 8, .reference_batch_size = 2});
      Gradients gradients(job, 1);
      for (auto& step : train) {
        if ((step.size() == 4) == in_half) throw std::runtime_error("wrong shape");
        std::ignore = step.reduce(gradients);
      }
    }));
    EXPECT_EQ(printed_after("had split this step of 8 samples in two").size(), in_half ? 1 : 0);
  }
}

}  // namespace
}  // namespace limber::test
