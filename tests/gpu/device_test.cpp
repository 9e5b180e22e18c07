// What must hold on a GPU. Each test also runs on the stand-in, which keeps the test itself right.

#include <cmath>
#include <csignal>
#include <sstream>

#include "engine/job_core.hpp"
#include "fixture.hpp"
#include "limber/metrics/internal/history.hpp"
#include "support/unequal_replicas.hpp"

namespace limber::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::Pointwise;

class Gpus : public GpuTest, public testing::WithParamInterface<Backend> {
 protected:
  Gpus() : GpuTest(GetParam()) {}
};

INSTANTIATE_TEST_SUITE_P(On, Gpus, testing::Values(Backend::kStandIn, Backend::kDevice),
                         name_of_backend);

// Exact in bfloat16, and different for each micro-batch.
Values pattern(std::size_t size, int part) {
  Values values(size);
  for (std::size_t i = 0; i < size; ++i) {
    values[i] = static_cast<float>((i * (2 * part + 3) + part) % 61) / 32 - 0.5F;
  }
  return values;
}

// Rank r takes parts [r·count, (r + 1)·count). Every third has weight 0, and holds NaN.
void check_reduction(Job& job, Worker& worker, std::size_t size, ElementType element, int count,
                     const Values& norm_factors = {}) {
  const auto weight_of = [](int part) { return part % 3 == 1 ? 0.0 : 3.0 + 2 * part; };
  const auto factor = [&](std::size_t i) { return norm_factors.empty() ? 1.0 : norm_factors[i]; };
  Gradients gradients = worker.gradients(size, element);
  GradientBuffer& buffer = *buffer_of(gradients);
  cuda::Memory factors_on_gpu;
  if (!norm_factors.empty()) {
    Values padded = norm_factors;
    padded.resize(cuda::groups_of(size) * cuda::kGroup);
    factors_on_gpu = worker.allocate(padded.size() * sizeof(float));
    worker.write(factors_on_gpu.get(), padded);
    buffer.weigh_norms({static_cast<const float*>(factors_on_gpu.get()), size});
  }
  Reduction got;
  for (int part = job.rank() * count, last = part + count - 1; part <= last; ++part) {
    worker.write(gradients.data(), weight_of(part) > 0 ? pattern(size, part) : Values(size, NAN),
                 element);
    if (part < last) buffer.accumulate(weight_of(part));
    if (part == last) got = buffer.reduce(weight_of(part), job.rank() == job.replicas() - 1);
  }

  Reduction expected;
  std::vector<double> sum(size);
  for (int part = 0; part < job.replicas() * count; ++part) {
    const Values values = pattern(size, part);
    for (std::size_t i = 0; i < size; ++i) {
      sum[i] += weight_of(part) * values[i];
      expected.scatter += factor(i) * weight_of(part) * values[i] * values[i];
    }
    expected.weight += weight_of(part);
    expected.parts += weight_of(part) > 0 ? 1 : 0;
  }
  const Values mean = worker.read(gradients.data(), size, element);
  const double tolerance = element == ElementType::kFloat32 ? 1e-6 : 2e-2;
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < size; ++i) {
    wrong += std::abs(mean[i] - sum[i] / expected.weight) <= tolerance ? 0 : 1;
    expected.mean_sqr += factor(i) * mean[i] * mean[i];
  }
  expected.scatter -= expected.weight * expected.mean_sqr;
  EXPECT_EQ(wrong, 0) << "of " << size << ", in " << count << " micro-batches";
  EXPECT_EQ(got.weight, expected.weight);
  EXPECT_EQ(got.parts, expected.parts);
  EXPECT_TRUE(got.flagged);
  EXPECT_NEAR(got.mean_sqr, expected.mean_sqr, 1e-6 * expected.mean_sqr);
  EXPECT_NEAR(got.scatter, expected.scatter, 1e-6 * expected.weight * static_cast<double>(size));
  EXPECT_EQ(job.group().broadcast(got.mean_sqr), got.mean_sqr);
}

TEST_P(Gpus, GiveTheWeightedMeanAndItsNorms) {
  for (const int replicas : {1, 2, 3}) {
    EXPECT_TRUE(launch(replicas, 0, [](Job& job) {
      Worker worker(job);
      for (const ElementType element : {ElementType::kFloat32, ElementType::kBfloat16}) {
        for (const int count : {1, 2, 4}) {
          for (const std::size_t size : {1, 7, 4099}) {
            check_reduction(job, worker, size, element, count);
          }
        }
      }
    }));
  }
}

TEST_P(Gpus, WeighTheNormsButNotTheMean) {
  Values factors(1031);
  for (std::size_t i = 0; i < factors.size(); ++i) factors[i] = static_cast<float>(i % 7) / 2;
  for (const int replicas : {1, 2}) {
    EXPECT_TRUE(launch(replicas, 0, [&](Job& job) {
      Worker worker(job);
      for (const ElementType element : {ElementType::kFloat32, ElementType::kBfloat16}) {
        check_reduction(job, worker, factors.size(), element, 3, factors);
      }
    }));
  }
}

TEST_P(Gpus, ReduceMoreElementsThanThereAreThreads) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Worker worker(job);
    const std::size_t size = cuda::kMaxBlocks * cuda::kThreads * cuda::kGroup + 4099;
    check_reduction(job, worker, size, ElementType::kFloat32, 2);
  }));
}

TEST_P(Gpus, KeepTheNormsOfGradientsThatShareAStepApart) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Worker worker(job);
    std::vector<Gradients> all;
    for (const std::size_t size : {3, 5000, 1}) all.push_back(worker.gradients(size));
    for (Gradients& each : all) {
      worker.write(each.data(), Values(each.size(), job.rank() == 0 ? 1 : 3));
      buffer_of(each)->queue_reduce(1, each.size() == 1 && job.rank() == 1);
    }
    for (Gradients& each : all) {
      const Reduction got = buffer_of(each)->reduce(1, false);
      EXPECT_EQ(got.mean_sqr, 4 * each.size());
      EXPECT_EQ(got.scatter, 2 * each.size());
      EXPECT_EQ(got.flagged, each.size() == 1);
      EXPECT_THAT(worker.read(each.data(), each.size()), Each(2));
    }
  }));
}

TEST_P(Gpus, SkipAStepThatIsNotFiniteOrHasNoWeight) {
  for (const int replicas : {1, 2}) {
    job_name = std::to_string(replicas);
    EXPECT_TRUE(launch(replicas, 0, [](Job& job) {
      Worker worker(job);
      StepDriver driver(job, "train", {.batch_size = 4, .max_local_batch_size = 1});
      for (const ElementType element : {ElementType::kFloat32, ElementType::kBfloat16}) {
        Gradients gradients = worker.gradients(3, element);
        const auto updates = [&](float first_value, double weight) {
          bool updated = false;
          std::ignore = driver.begin_step();
          for (Step& step : driver.micro_batches(4)) {
            EXPECT_THAT(worker.read(gradients.data(), 3, element), Each(0));
            step.set_weight(weight);
            worker.write(gradients.data(), {1, step.offset() == 0 ? first_value : 1, 1}, element);
            updated = step.reduce(gradients);
          }
          return updated;
        };
        EXPECT_FALSE(updates(NAN, 1));
        EXPECT_FALSE(updates(INFINITY, 1));
        EXPECT_TRUE(updates(1e30F, 1)) << "only its square overflows";
        EXPECT_FALSE(updates(1, 0));
        EXPECT_TRUE(updates(5, 1));
        EXPECT_THAT(worker.read(gradients.data(), 3, element),
                    Pointwise(FloatNear(1e-2F), Values{1, 2, 1}));
      }
    }));
  }
}

TEST_P(Gpus, UseTheDefaultStreamUnlessGivenOne) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Gradients gradients(job, 2, {.device = Device::kCuda});
    DeviceMemory memory(job, gradients.data(), 2 * sizeof(float));
    const auto saved_form = [](float value) {
      return detail::to_bytes(std::uint64_t{8}) + detail::to_bytes(Values(2, value));
    };
    StepDriver driver(job, "train", {.batch_size = 2});
    std::ignore = driver.begin_step();
    for (Step& step : driver.micro_batches(2)) {
      std::istringstream in(saved_form(job.rank() == 0 ? 2 : 4));
      memory.load(in);
      EXPECT_TRUE(step.reduce(gradients));
    }
    std::ostringstream out;
    memory.save(out);
    EXPECT_EQ(out.str(), saved_form(3));
  }));
}

TEST_P(Gpus, KeepADroppedReductionOutOfTheNextGradient) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Worker worker(job);
    Gradients gradients = worker.gradients(3);
    GradientBuffer& buffer = *buffer_of(gradients);
    worker.write(gradients.data(), Values(3, 100));
    buffer.queue_reduce(job.rank() == 0 ? 1 : 7, false);
    buffer.discard_accumulated();
    const Values own(3, job.rank() == 0 ? 2 : 4);
    worker.write(gradients.data(), own);
    EXPECT_EQ(worker.read(gradients.data(), 3), own);
    EXPECT_EQ(buffer.reduce(1, false).weight, 2);
    EXPECT_THAT(worker.read(gradients.data(), 3), Each(3));
    buffer.queue_reduce(1, false);  // still in flight when the Gradients go
  }));
}

TEST_P(Gpus, SaveAndRestoreAStateOfSeveralPieces) {
  constexpr std::size_t kSize = (9 << 20) / sizeof(float) + 1;
  for (const bool resumes : {false, true}) {
    EXPECT_TRUE(launch(1, 0, [&](Job& job) {
      Worker worker(job);
      const cuda::Memory memory = worker.allocate(kSize * sizeof(float));
      DeviceMemory state(job, memory.get(), kSize * sizeof(float), worker.stream());
      const auto tracked = job.track("state", state);
      EXPECT_EQ(tracked.restored(), resumes);
      const Values values = pattern(kSize, 0);
      for ([[maybe_unused]] const int epoch : job.epochs(1)) worker.write(memory.get(), values);
      EXPECT_TRUE(worker.read(memory.get(), kSize) == values);
    }));
  }
}

TEST_P(Gpus, ResumeBitForBit) {
  Cluster unbroken = start_model(2, {});
  ASSERT_TRUE(unbroken.all_exit_with(0));
  const std::string out = unbroken[0].out();  // NCCL_DEBUG adds other lines
  const std::size_t first = out.find("weights: ");
  ASSERT_NE(first, std::string::npos);
  const std::string weights = out.substr(first, out.find('\n', first) + 1 - first);
  EXPECT_THAT(unbroken[1].out(), HasSubstr(weights));

  job_name = "stopped";
  const Hook stop = [](Step& step, Gradients&) {
    if (step.number() == 3) raise(SIGTERM);
  };
  ASSERT_TRUE(start_model(2, stop).all_exit_with(exit_code::kStopped));
  EXPECT_LT(saved().step, kModelSteps);
  Cluster resumed = start_model(2, {});
  ASSERT_TRUE(resumed.all_exit_with(0));
  EXPECT_THAT(resumed[0].out(), HasSubstr(weights));
}

TEST_P(Gpus, SaveWhenAPeerIsKilledInAReduction) {
  const Hook kill_first = [](Step& step, Gradients&) {
    if (step.number() == 4 && step.is_last() && std::getenv("LIMBER_RANK")[0] == '0') {
      raise(SIGKILL);
    }
  };
  ASSERT_TRUE(start_model(3, kill_first).all_exit_with(exit_code::kRestart, 0));
  // A survivor that is slow to see step 3 end may give it up.
  EXPECT_THAT(saved().step, testing::AnyOf(2, 3));
  EXPECT_TRUE(start_model(2, {}).all_exit_with(0));
}

// Rank 1 leaves, rank 0 dies, and a fourth process joins on a GPU that one of them had.
TEST_P(Gpus, GoOnThroughALeaveALossAndAJoin) {
  const auto main = [&](int number) {
    const auto reached = [&](int step) { return scratch / fmt::format("step {}", step); };
    if (number == 3) std::ignore = eventually([&] { return exists(reached(6)); });
    return run([&](Job& job) {
      const int gpu = select_gpu(job);
      EXPECT_TRUE(GetParam() == Backend::kDevice || gpu == number % 3) << gpu;
      train_model(job, [&](Step& step, Gradients&) {
        if (number == 1 && step.number() == 2) raise(SIGTERM);
        if (number == 0 && step.number() == 4 && step.is_last()) raise(SIGKILL);
        if (step.number() != 6 || job.replicas() > 1 || !step.is_last()) return;
        write_file(reached(6), "");
        EXPECT_TRUE(eventually([&] {
          const JobCore& core = core_of(job);
          return core.process.membership->joiners() > 0 && !core.checkpointer.saving_held();
        }));
      });
    });
  };
  Cluster job = start(4, main, {{"LIMBER_ELASTIC_MIN_REPLICAS", "1"}, {"LIMBER_REPLICAS", "3"}});
  EXPECT_EQ(job[1].wait(), exit_code::kStopped) << job.output();
  for (const int number : {2, 3}) {
    EXPECT_EQ(job[number].wait(), 0) << job.output();
    EXPECT_THAT(job[number].out(), HasSubstr("weights: "));
  }
  EXPECT_THAT(job.output(), testing::Not(HasSubstr("resuming")));
}

TEST_P(Gpus, TimeStepsOnTheDevice) {
  constexpr double kCompute = 0.02;
  constexpr double kUpdate = 0.01;
  EXPECT_TRUE(launch(2, 0, [&](Job& job) {
    Worker worker(job);
    Gradients gradients = worker.gradients(3);
    StepDriver driver(job, "train", {.batch_size = 8, .max_local_batch_size = 2});
    while (job.steps() < 8 && driver.begin_step()) {
      for (Step& step : driver.micro_batches(8)) {
        worker.keep_busy(Seconds(kCompute));
        if (step.reduce(gradients)) worker.keep_busy(Seconds(kUpdate));
      }
    }
    // By the host's clock, accumulation and update would take no time, and the sync all of it.
    const ProfileRow row = job.profiler().table().at({1, 2, 2});
    const auto accumulations = static_cast<double>(row.accum_count);
    const auto updates = static_cast<double>(row.optim_count);
    EXPECT_GE(row.accum_count, 5);
    EXPECT_GE(row.optim_count, 5);
    EXPECT_GE(row.accum_step_time, 0.95 * kCompute * accumulations);
    EXPECT_GE(row.optim_update_time, 0.95 * kUpdate * updates);
    EXPECT_GT(row.optim_sync_time, 0);
    EXPECT_GE(row.optim_step_time - row.optim_sync_time - row.optim_update_time,
              0.95 * kCompute * updates);
  }));
  std::vector<std::string> notes;
  const Point shown = read_history(directory(), notes).at(0).points.back();
  EXPECT_GE(shown.seconds.of(Activity::kCompute), kCompute);
  EXPECT_GE(shown.seconds.of(Activity::kUpdate), kUpdate / 2);
}

// By the host's clock the ranks are equal, since it only queues the work.
TEST_P(Gpus, BalanceSharesByTheDevicesClock) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Worker worker(job);
    Gradients gradients = worker.gradients(3);
    StepDriver driver(job, "train",
                      {.batch_size = 24, .max_local_batch_size = 8, .balance_replicas = true});
    UnequalReplicas replicas;
    for (int balanced = 0; balanced < 3 && driver.begin_step();) {
      for (Step& step : driver.micro_batches(24)) {
        replicas.count(step);
        worker.keep_busy(replicas.time_for(job, step.size()));
        const auto middle = static_cast<float>(2 * step.offset() + step.size()) / 2;
        worker.write(gradients.data(), Values(3, middle));
        if (!step.reduce(gradients)) continue;
        EXPECT_NEAR(worker.read(gradients.data(), 3)[0], 12, 1e-4);
        if (replicas.balanced(job, step)) ++balanced;
      }
    }
  }));
}

}  // namespace
}  // namespace limber::test
