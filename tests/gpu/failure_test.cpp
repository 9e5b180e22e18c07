// What only the stand-in can show or provoke.

#include <bit>
#include <cmath>
#include <csignal>
#include <sstream>

#include "fixture.hpp"

namespace limber::test {
namespace {

using testing::AnyOf;
using testing::Not;
using StandInGpu = GpuTest;

// NCCL's codes.
constexpr int kInvalidArgument = 4;
constexpr int kInvalidUsage = 5;
constexpr int kRemoteError = 6;

bool is_rank(int rank) {
  return std::stoi(std::getenv("LIMBER_RANK")) == rank;
}

// Runs `action` on `rank` before the reduction of step 4, once every rank has committed step 3.
std::function<int(int)> model_with_fault(int rank, const std::function<void(Gradients&)>& action,
                                         const std::function<void()>& afterwards = {}) {
  return [=](int) {
    const int code = run([&](Job& job) {
      train_model(job, [&](Step& step, Gradients& gradients) {
        if (step.number() != 4 || !step.is_last()) return;
        job.group().barrier();
        if (is_rank(rank)) action(gradients);
      });
    });
    if (afterwards) afterwards();
    return code;
  };
}

void expect_aborted() {
  EXPECT_EQ(stand_in().aborts, 1);
  EXPECT_EQ(stand_in().destroys, 0);
  EXPECT_EQ(stand_in().live_handles, 0);
}

void make_gradients(Job& job) {
  const Gradients gradients(job, 1000, {.device = Device::kCuda});
}

TEST(Bfloat16, RoundsToNearestEvenAndKeepsNan) {
  const auto rounded = [](std::uint32_t bits) {
    return cuda::to_bfloat16(std::bit_cast<float>(bits));
  };
  EXPECT_EQ(rounded(0x3f807fff), 0x3f80);
  EXPECT_EQ(rounded(0x3f808000), 0x3f80);
  EXPECT_EQ(rounded(0x3f808001), 0x3f81);
  EXPECT_EQ(rounded(0xbf818000), 0xbf82);
  EXPECT_EQ(rounded(0x7f7fffff), 0x7f80);
  EXPECT_TRUE(std::isnan(cuda::from_bfloat16(rounded(0x7fffffff))));  // a GPU's NaN
  EXPECT_EQ(cuda::from_bfloat16(0xc0a0), -5);
}

TEST_F(StandInGpu, WaitsOncePerOptimizerStepAndNeverWhileAccumulating) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Worker worker(job);
    Gradients first = worker.gradients(10);
    Gradients second = worker.gradients(20, ElementType::kBfloat16);
    StepDriver driver(job, "train", {.batch_size = 6, .max_local_batch_size = 1});
    while (job.steps() < 5 && driver.begin_step()) {
      const int queries = stand_in().queries;
      for (Step& step : driver.micro_batches(6)) {
        EXPECT_EQ(stand_in().queries, queries);
        EXPECT_EQ(step.reduce(first, second), step.is_last());
      }
    }
    EXPECT_EQ(stand_in().stream_waits, 5);
    // For each buffer, one pass for each of three micro-batches and one for the mean.
    EXPECT_EQ(stand_in().kernels, 5 * 2 * 4);
    EXPECT_EQ(stand_in().sums, 5 * (2 + 1)) << "one for each buffer, and one tally";
  }));
}

TEST_F(StandInGpu, TakesAllItsMemoryBeforeTheFirstStep) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    Gradients gradients(job, 1000, {.device = Device::kCuda});
    stand_in().largest_allocation = 0;
    StepDriver driver(job, "train", {.batch_size = 6, .max_local_batch_size = 1});
    for (Step& step : driver.micro_batches(driver.begin_step().value())) {
      EXPECT_EQ(step.reduce(gradients), step.is_last());
    }
  }));
}

TEST_F(StandInGpu, PollsWhileNcclIsInProgressAndClosesCleanly) {
  Cluster cluster = start(2, [&](int) {
    const int code = run([](Job& job) { train_model(job); });
    EXPECT_GE(stand_in().in_progress_answers, 3 * (1 + kModelSteps));
    // A rank that is slow to finalize is not waited for.
    EXPECT_EQ(stand_in().destroys + stand_in().aborts, 1);
    EXPECT_EQ(stand_in().live_handles, 0);
    if (stand_in().finalizes == 1) std::puts("finalized");
    return code;
  });
  EXPECT_TRUE(cluster.all_exit_with(0));
  EXPECT_THAT(cluster.output(), HasSubstr("finalized"));
}

TEST_F(StandInGpu, AbortsAndSavesWhenAPeerDiesOrFreezes) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    job_name = std::to_string(signal);
    const auto fault = [&](Gradients&) { raise(signal); };
    Cluster cluster = start(2, model_with_fault(1, fault, expect_aborted),
                            {{"LIMBER_TIMEOUT_HEARTBEAT", signal == SIGSTOP ? "3" : "30"}});
    ASSERT_TRUE(cluster.all_exit_with(exit_code::kRestart, 1));
    EXPECT_THAT(cluster[0].err(), HasSubstr("rank 1"));
    EXPECT_EQ(saved().step, 3);
    cluster[1].signal(SIGKILL);
    cluster[1].wait();
    EXPECT_TRUE(start_model(1, {}).all_exit_with(0));
  }
}

TEST_F(StandInGpu, FreesATrainerThatWaitsForTheWholeDeviceWhenAPeerDies) {
  const std::filesystem::path queued = scratch / "queued";
  Cluster cluster = start(2, [&](int rank) {
    return run([&](Job& job) {
      Worker worker(job);
      Gradients gradients = worker.gradients(3);
      if (rank == 1) {
        std::ignore = eventually([&] { return exists(queued); });
        raise(SIGKILL);
      }
      buffer_of(gradients)->queue_reduce(1, false);
      write_file(queued, "");
      worker.allocate(4).reset();  // waits for every stream, as cudaFree does
      EXPECT_EQ(stand_in().aborts, 1);
      buffer_of(gradients)->reduce(1, false);
      ADD_FAILURE() << "an aborted reduction was trusted";
    });
  });
  EXPECT_TRUE(cluster.all_exit_with(exit_code::kRestart, 1));
}

TEST_F(StandInGpu, FreesSuchATrainerWhenOnlyNcclKnowsOfTheFailure) {
  Cluster cluster = start(2, [&](int rank) {
    return run([&](Job& job) {
      Worker worker(job);
      Gradients gradients = worker.gradients(3);
      // Rank 1 stays alive, and neither reduces nor calls another collective.
      if (rank == 1) {
        EXPECT_TRUE(eventually([&] { return JobView(job).plane().failed(); }));
      }
      buffer_of(gradients)->queue_reduce(1, false);
      if (rank == 0) stand_in().async_error = kRemoteError;
      worker.allocate(4).reset();  // waits for every stream
      buffer_of(gradients)->reduce(1, false);
    });
  });
  EXPECT_TRUE(cluster.all_exit_with(exit_code::kRestart));
  EXPECT_THAT(cluster[1].err(), HasSubstr("NCCL failed on rank 0"));
}

TEST_F(StandInGpu, SavesAndExitsThoughTheAbortNeverReturns) {
  const auto model = model_with_fault(1, [](Gradients&) { raise(SIGKILL); });
  Cluster cluster = start(2, [&](int rank) {
    stand_in().abort_blocks = true;
    const int code = model(rank);
    EXPECT_EQ(stand_in().aborts, 1);
    return code;
  });
  ASSERT_TRUE(cluster.all_exit_with(exit_code::kRestart, 1));
  EXPECT_EQ(saved().step, 3);
}

TEST_F(StandInGpu, GivesUpTogetherOnEachKindOfNcclError) {
  const std::map<std::string, std::function<void(Gradients&)>> faults{
      {"asynchronous", [](Gradients&) { stand_in().async_error = kRemoteError; }},
      {"while-running",
       [](Gradients& gradients) {
         buffer_of(gradients)->queue_reduce(2, false);
         stand_in().async_error = kRemoteError;
       }},
      {"unreadable", [](Gradients&) { stand_in().state_error = kRemoteError; }},
      {"refused", [](Gradients&) { stand_in().call_error = kInvalidArgument; }}};
  for (const auto& [name, fault] : faults) {
    job_name = name;
    Cluster cluster = start(2, model_with_fault(1, fault, expect_aborted));
    ASSERT_TRUE(cluster.all_exit_with(exit_code::kRestart)) << name;
    EXPECT_THAT(cluster[0].err(), HasSubstr("NCCL failed on rank 1 (GPU 1) in step.reduce: "));
    EXPECT_EQ(saved().step, 3);
    EXPECT_TRUE(start_model(2, {}).all_exit_with(0)) << name;
  }
}

TEST_F(StandInGpu, DistrustsASumThatAPeersAbortHasEnded) {
  const auto fault = [](Gradients&) { stand_in().peer_aborts = true; };
  Cluster cluster = start(2, model_with_fault(0, fault, expect_aborted));
  ASSERT_TRUE(cluster.all_exit_with(exit_code::kRestart));
  EXPECT_THAT(cluster[0].err(), HasSubstr("rank 0 got an incomplete sum in step.reduce"));
  EXPECT_EQ(saved().step, 3);
  EXPECT_TRUE(start_model(2, {}).all_exit_with(0));
}

TEST_F(StandInGpu, DistrustsAFinishedSumOnceTheGroupHasFailed) {
  EXPECT_TRUE(launch(2, exit_code::kRestart, [](Job& job) {
    Worker worker(job);
    Gradients gradients = worker.gradients(3);
    buffer_of(gradients)->queue_reduce(1, false);
    worker.allocate(4).reset();  // waits for every stream
    JobView(job).plane().fail({GroupFailure::Kind::kPeerLost, "a peer was lost"});
    buffer_of(gradients)->reduce(1, false);
    ADD_FAILURE() << "the sum was trusted";
  }));
}

TEST_F(StandInGpu, GivesUpOnACallThatStaysInProgress) {
  const auto fault = [](Gradients&) { stand_in().stuck_in_progress = true; };
  Cluster cluster =
      start(2, model_with_fault(1, fault, expect_aborted), {{"LIMBER_TIMEOUT_COLLECTIVE", "3"}});
  ASSERT_TRUE(cluster.all_exit_with(exit_code::kRestart));
  EXPECT_THAT(cluster[0].err(), HasSubstr("step.reduce"));
  EXPECT_THAT(cluster[0].err(), HasSubstr("within 3 s"));
  EXPECT_EQ(saved().step, 3);
}

TEST_F(StandInGpu, LeavesTheSaveToThePeersOfABrokenGpu) {
  const auto fault = [](Gradients&) { stand_in().query_error = CUDA_ERROR_ILLEGAL_ADDRESS; };
  Cluster cluster = start(2, model_with_fault(0, fault, expect_aborted));
  EXPECT_EQ(cluster[0].wait(), exit_code::kFailed) << cluster.output();
  EXPECT_EQ(cluster[1].wait(), exit_code::kRestart) << cluster.output();
  EXPECT_THAT(cluster[1].err(), HasSubstr("an illegal memory access was encountered (error 700)"));
  EXPECT_EQ(saved().step, 3);
}

TEST_F(StandInGpu, GivesALoneReplicasWaitADeadline) {
  const auto trainer = [](Job& job) {
    Gradients gradients(job, 1, {.device = Device::kCuda});
    stand_in().stalled = true;
    EXPECT_THAT([&] { buffer_of(gradients)->reduce(1, false); },
                testing::ThrowsMessage<Error>(HasSubstr("GPU 0 did not finish step.reduce")));
    stand_in().stalled = false;
  };
  EXPECT_TRUE(launch(1, 0, trainer, {{"LIMBER_TIMEOUT_COLLECTIVE", "1"}}));
}

TEST_F(StandInGpu, TellsRanksThatReduceDifferentThings) {
  EXPECT_TRUE(launch(2, exit_code::kFailed, [](Job& job) {
    Gradients first(job, 4, {.device = Device::kCuda});
    Gradients second(job, 4, {.device = Device::kCuda});
    buffer_of(job.rank() == 0 ? first : second)->reduce(1, false);
  }));
  EXPECT_THAT(output, HasSubstr("ranks called different collectives"));

  EXPECT_TRUE(launch(2, exit_code::kFailed, [](Job& job) {
    Gradients gradients(job, 4, {.device = Device::kCuda});
    if (job.rank() == 0) job.group().barrier();
    buffer_of(gradients)->reduce(1, false);
  }));
  EXPECT_THAT(output, HasSubstr("rank 1 is in step.reduce"));
}

TEST_F(StandInGpu, GivesEachLocalRankItsOwnGpu) {
  EXPECT_TRUE(launch(3, 0, [](Job& job) {
    const Gradients gradients(job, 1, {.device = Device::kCuda});
    EXPECT_EQ(stand_in().selected_device, -1);
    EXPECT_EQ(select_gpu(job), job.rank());
    EXPECT_EQ(stand_in().selected_device, job.rank());
  }));
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    stand_in().devices = 1;
    EXPECT_EQ(select_gpu(job), 0);
  }));

  Cluster crowded = start(3, [](int) {
    stand_in().devices = 2;
    return run(make_gradients);
  });
  EXPECT_EQ(crowded[2].wait(), exit_code::kBadUsage);
  EXPECT_THAT(crowded[2].err(), HasSubstr("3 replicas, but rank 2 sees only 2 GPUs"));
}

TEST_F(StandInGpu, SaysWhyAGpuCannotBeUsed) {
  const auto refusal = [&](int replicas, int status, const std::function<void()>& fault) {
    Cluster cluster = start(replicas, [&](int rank) {
      if (rank == 0) fault();
      return run(make_gradients);
    });
    EXPECT_EQ(cluster[0].wait(), status) << cluster.output();
    for (int rank = 1; rank < replicas; ++rank) {
      EXPECT_THAT(cluster[rank].wait(), AnyOf(status, exit_code::kRestart)) << cluster.output();
    }
    return cluster[0].err();
  };
  EXPECT_THAT(refusal(1, 2, [] { stand_in().devices = 0; }),
              HasSubstr("a GPU was asked for, but CUDA cannot start: no CUDA-capable device"));
  EXPECT_THAT(refusal(1, 2, [] { stand_in().driver_version = 11080; }),
              HasSubstr("this one is for CUDA 11.8"));
  EXPECT_THAT(refusal(1, 1, [] { stand_in().largest_allocation = 100; }),
              HasSubstr("cannot allocate 4000 bytes on GPU 0: out of memory"));
  EXPECT_THAT(refusal(2, 2, [] { stand_in().async_error = kInvalidUsage; }),
              HasSubstr("invalid usage; each replica needs a GPU of its own"));
  EXPECT_THAT(refusal(2, 2, [] { setenv("NCCL_COMM_BLOCKING", "1", 1); }),
              HasSubstr("NCCL_COMM_BLOCKING is 1, but must be 0 or unset"));
}

TEST_F(StandInGpu, RefusesASpanAndAStateOfAnotherSize) {
  EXPECT_TRUE(launch(1, 0, [](Job& job) {
    Gradients gradients(job, 4, {.device = Device::kCuda});
    EXPECT_THROW(std::ignore = gradients.span(), UsageError);
    std::stringstream saved;
    DeviceMemory(job, gradients.data(), 16).save(saved);
    std::istringstream cut(saved.str().substr(0, 20));
    EXPECT_THAT([&] { DeviceMemory(job, gradients.data(), 8).load(saved); },
                testing::ThrowsMessage<Error>(HasSubstr("the 16 bytes that were saved")));
    EXPECT_THAT([&] { DeviceMemory(job, gradients.data(), 16).load(cut); },
                testing::ThrowsMessage<Error>(HasSubstr("only 12 of")));
  }));
}

TEST(NoGpu, IsAUsageErrorAndCostsAHostJobNothing) {
  const auto on_host = [](Job& job) {
    Gradients gradients(job, 4);
    EXPECT_EQ(buffer_of(gradients)->reduce(1, false).weight, 1);
    EXPECT_THAT(read_file("/proc/self/maps"),
                Not(AnyOf(HasSubstr("libcuda"), HasSubstr("libnccl"))));
  };
  Process host([&] { return run(on_host); }, {});
  EXPECT_EQ(host.wait(), 0) << host.out();

  // Whatever this machine has: no driver, or one that is shown no device.
  Process device([] { return run(make_gradients); }, {{"CUDA_VISIBLE_DEVICES", ""}});
  EXPECT_EQ(device.wait(), exit_code::kBadUsage);
  EXPECT_THAT(device.err(), HasSubstr("a GPU was asked for"));
}

}  // namespace
}  // namespace limber::test
