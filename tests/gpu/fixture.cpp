#include "fixture.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <sstream>
#include <thread>

namespace limber::test {
namespace {

template <class Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name));
}

std::size_t bytes_of(std::size_t size, ElementType element) {
  return size * (element == ElementType::kFloat32 ? 4 : 2);
}

}  // namespace

void GpuTest::SetUp() {
  if (backend_ == Backend::kStandIn) return;
  gpus_ = count_gpus();
  if (gpus_ == 0) GTEST_SKIP() << "this machine has no GPU";
}

Cluster GpuTest::start(int replicas, const std::function<int(int)>& main, Environment environment) {
  const auto prepared = [&](int rank) {
    enter_backend(backend_, rank, replicas, gpus_);
    return main(rank);
  };
  return {replicas, directory(), prepared, gpu_environment(scratch, std::move(environment))};
}

Cluster GpuTest::start_model(int replicas, const Hook& before_reduce,
                             const Environment& environment) {
  const auto main = [&](int) { return run([&](Job& job) { train_model(job, before_reduce); }); };
  return start(replicas, main, environment);
}

testing::AssertionResult GpuTest::launch(int replicas, int status, const Trainer& trainer,
                                         const Environment& environment) {
  Cluster cluster = start(replicas, [&](int) { return run(trainer); }, environment);
  testing::AssertionResult result = cluster.all_exit_with(status);
  output = cluster.output();
  return result;
}

Worker::Worker(Job& job) : job_(job) {
  const int index = select_gpu(job);
  context_ = std::make_shared<cuda::Context>(cuda::DriverApi(), index, kPatience);
  stream_ = context_->make_stream();
}

Gradients Worker::gradients(std::size_t size, ElementType element) {
  return {job_, size, {.element = element, .device = Device::kCuda, .stream = stream()}};
}

void Worker::write(void* device, const Values& values, ElementType element) {
  const std::size_t bytes = bytes_of(values.size(), element);
  void* const source = sources_.emplace_back(context_->allocate_pinned(bytes)).get();
  if (element == ElementType::kFloat32) {
    std::memcpy(source, values.data(), bytes);
  } else {
    std::ranges::transform(values, static_cast<std::uint16_t*>(source), cuda::to_bfloat16);
  }
  context_->copy_to_device(device, source, bytes, stream());
}

void Worker::keep_busy(Seconds time) {
  const auto sleep = [](void* argument) {
    const std::unique_ptr<Seconds> length(static_cast<Seconds*>(argument));
    std::this_thread::sleep_for(*length);
  };
  const auto launch = from_driver<decltype(cuLaunchHostFunc)>("cuLaunchHostFunc");
  ASSERT_EQ(launch(stream(), sleep, new Seconds(time)), CUDA_SUCCESS);
}

Values Worker::read(void* device, std::size_t size, ElementType element) {
  const std::size_t bytes = bytes_of(size, element);
  std::stringstream saved;
  DeviceMemory(job_, device, bytes, stream()).save(saved);
  saved.ignore(sizeof(std::uint64_t));
  Values values(size);
  if (element == ElementType::kFloat32) {
    saved.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(bytes));
  } else {
    std::vector<std::uint16_t> halves(size);
    saved.read(reinterpret_cast<char*>(halves.data()), static_cast<std::streamsize>(bytes));
    std::ranges::transform(halves, values.begin(), cuda::from_bfloat16);
  }
  return values;
}

void train_model(Job& job, const Hook& before_reduce) {
  constexpr std::size_t kSize = 5;
  constexpr std::int64_t kBatch = 12;
  constexpr float kRate = 0.3F;
  // Of the mean over samples [first, first + count), where sample n pulls weight i to n·(i + 1).
  const auto gradient_at = [](Values weights, std::int64_t first, std::int64_t count) {
    const float mean = static_cast<float>(2 * first + count - 1) / 2;
    for (std::size_t i = 0; i < kSize; ++i) weights[i] -= mean * static_cast<float>(i + 1);
    return weights;
  };
  const auto updated = [](Values weights, const Values& gradient) {
    for (std::size_t i = 0; i < kSize; ++i) weights[i] -= kRate * gradient[i];
    return weights;
  };

  Worker worker(job);
  const cuda::Memory on_gpu = worker.allocate(kSize * sizeof(float));
  worker.write(on_gpu.get(), Values(kSize));
  DeviceMemory state(job, on_gpu.get(), kSize * sizeof(float), worker.stream());
  const auto saved_state = job.track("weights", state);
  Values weights = worker.read(on_gpu.get(), kSize);
  Gradients gradients = worker.gradients(kSize);

  StepDriver driver(job, "train", {.batch_size = kBatch, .max_local_batch_size = 2});
  while (job.steps() < kModelSteps && driver.begin_step()) {
    for (Step& step : driver.micro_batches(kBatch)) {
      worker.write(gradients.data(),
                   gradient_at(weights, job.samples() + step.offset(), step.size()));
      if (before_reduce) before_reduce(step, gradients);
      if (!step.reduce(gradients)) continue;
      weights = updated(weights, worker.read(gradients.data(), kSize));
      worker.write(on_gpu.get(), weights);
    }
  }
  driver.end_pass();

  Values expected(kSize);
  for (int step = 0; step < kModelSteps; ++step) {
    expected = updated(expected, gradient_at(expected, step * kBatch, kBatch));
  }
  weights = worker.read(on_gpu.get(), kSize);
  EXPECT_THAT(weights, testing::Pointwise(testing::FloatNear(1e-3F), expected));
  fmt::print("weights: {:a}\n", fmt::join(weights, " "));
}

}  // namespace limber::test
