// usage: pass_bench [--tiny]
// The bandwidth of Limber's passes over a gradient of GPT-2 small's size ÷ that of a copy within
// the GPU. Bandwidth counts the bytes read and written, and events on the stream give the time.

#include <dlfcn.h>

#include <bit>
#include <limber/limber.hpp>
#include <limits>

#include "cuda/context.hpp"
#include "measure.hpp"

namespace limber::bench {
namespace {

class Contest {
 public:
  Contest(const cuda::Context& context, std::size_t elements, int rounds)
      : context_(context), groups_(cuda::groups_of(elements)), rounds_(rounds) {
    for (const cuda::Memory* memory : {&gradient_, &accumulator_}) {
      context_.zero(memory->get(), float_bytes(), stream_.get());
    }
    context_.zero(sums_.get(), kSumBytes, stream_.get());
  }

  /// In bytes a second.
  [[nodiscard]] double copy() const {
    // Limber itself never copies within the device, so it does not load this call.
    static const auto copy_async = reinterpret_cast<decltype(&cuMemcpyDtoDAsync)>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyDtoDAsync_v2"));
    return bandwidth(2 * float_bytes(), [&] {
      if (copy_async(std::bit_cast<CUdeviceptr>(accumulator_.get()),
                     std::bit_cast<CUdeviceptr>(gradient_.get()), float_bytes(),
                     stream_.get()) != CUDA_SUCCESS) {
        throw Error("the copy failed");
      }
    });
  }

  [[nodiscard]] double pass(cuda::Pass::Kind kind, bool bfloat16, bool accumulated,
                            float coefficient) const {
    auto* const sums = static_cast<double*>(sums_.get());
    const cuda::Pass pass{
        .kind = kind,
        .bfloat16 = bfloat16,
        .accumulated = accumulated,
        .blocks = cuda::blocks_for(groups_),
        .groups = groups_,
        .gradient = gradient_.get(),
        .accumulator = static_cast<float*>(accumulator_.get()),
        .accumulated_squares = sums,
        .row = {.share = reinterpret_cast<cuda::Share*>(sums + 3 * cuda::kMaxBlocks),
                .weighted_squares = sums + cuda::kMaxBlocks,
                .mean_squares = sums + 2 * cuda::kMaxBlocks},
        .weight = 1,
        .kept = 0.5,
        .coefficient = coefficient};
    const std::size_t gradient = float_bytes() / (bfloat16 ? 2 : 1);
    const std::size_t read = gradient + (accumulated ? float_bytes() : 0);
    const std::size_t target = kind == cuda::Pass::Kind::kAccumulate ? float_bytes() : gradient;
    return bandwidth(read + (cuda::writes_result(pass, coefficient) ? target : 0),
                     [&] { context_.launch(pass, stream_.get()); });
  }

 private:
  static constexpr std::size_t kSumBytes = 4 * sizeof(double) * cuda::kMaxBlocks;

  [[nodiscard]] std::size_t float_bytes() const { return groups_ * sizeof(cuda::Packet<float>); }

  double bandwidth(std::size_t bytes, const std::function<void()>& queue) const {
    const cuda::Event began = context_.make_event(/*timed=*/true);
    const cuda::Event ended = context_.make_event(/*timed=*/true);
    std::vector<double> seconds;
    for (int round = 0; round < rounds_; ++round) {
      queue();  // keeps the device busy while the timed one is launched
      context_.record(began.get(), stream_.get());
      queue();
      context_.record(ended.get(), stream_.get());
      context_.wait_until([&] { return context_.done(ended.get()); }, "the benchmark");
      seconds.push_back(context_.seconds_between(began.get(), ended.get()));
    }
    return static_cast<double>(bytes) / median(seconds);
  }

  const cuda::Context& context_;
  std::size_t groups_;
  int rounds_;
  cuda::Stream stream_ = context_.make_stream();
  cuda::Memory gradient_ = context_.allocate(float_bytes());
  cuda::Memory accumulator_ = context_.allocate(float_bytes());
  cuda::Memory sums_ = context_.allocate(kSumBytes);
};

void compare(Job& job, bool tiny) {
  using Kind = cuda::Pass::Kind;
  struct Case {
    const char* name;
    Kind kind;
    bool accumulated;
    float coefficient;
  };
  const auto context =
      std::make_shared<cuda::Context>(cuda::DriverApi(), select_gpu(job), Seconds(60));
  const Contest contest(*context, tiny ? 4096 : 124'439'808, tiny ? 3 : 21);
  const double copy = contest.copy();
  job.log("{:<32} {:>9} {:>9.0f} GB/s", "a copy", "", copy / 1e9);

  double worst = std::numeric_limits<double>::infinity();
  for (const bool bfloat16 : {false, true}) {
    for (const Case& each :
         {Case{"a lone replica's norm", Kind::kContribute, false, 1},
          Case{"weighing", Kind::kContribute, false, 0.5},
          Case{"accumulating", Kind::kAccumulate, true, 0.5},
          Case{"weighing, with the accumulator", Kind::kContribute, true, 0.5}}) {
      const double speed = contest.pass(each.kind, bfloat16, each.accumulated, each.coefficient);
      worst = std::min(worst, speed / copy);
      job.log("{:<32} {:>9} {:>9.0f} GB/s {:>6.2f}", each.name, bfloat16 ? "bfloat16" : "float32",
              speed / 1e9, speed / copy);
    }
  }
  print_ratio(worst);
}

}  // namespace
}  // namespace limber::bench

int main(int argc, char** argv) {
  return limber::run({.log = {.level = "error"}}, [&](limber::Job& job) {
    limber::bench::compare(job, limber::bench::is_tiny(argc, argv));
  });
}
