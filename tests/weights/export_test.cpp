#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <sstream>

#include "limber/checkpoint/internal/store.hpp"
#include "limber/checkpoint/internal/tensor_state.hpp"
#include "limber/checkpoint/state.hpp"
#include "weights/files.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

template <class... Fields>
std::string archived(const Fields&... fields) {
  std::ostringstream out;
  cereal::BinaryOutputArchive{out}(fields...);
  return out.str();
}

std::string state_of(const std::string& label, const std::string& values) {
  return archived(std::uint32_t{1}, std::uint64_t{1}, label, values);
}

class Export : public testing::Test {
 protected:
  Export() { write_file(output, "an earlier export"); }

  fs::path save(std::int64_t step, const std::string& model) {
    return CheckpointStore(job.path(), {}, {}).save({step, 0, {{"model", model}}});
  }

  void expect_refusal(const Outcome& outcome, int status, const std::string& problem) const {
    EXPECT_EQ(outcome.status, status) << problem;
    EXPECT_THAT(outcome.err, HasSubstr(problem));
    EXPECT_EQ(outcome.out, "");
    EXPECT_EQ(read_file(output), "an earlier export");
    EXPECT_THAT(FileSystem::real().list(folder.path()), ElementsAre("model.safetensors"));
  }

  const fs::path released = source_path("tests/weights/format1");
  Scratch job;
  Scratch folder;
  fs::path output = folder / "model.safetensors";
};

TEST_F(Export, ReadsATorchModelOfTheFirstRelease) {
  const Outcome outcome = run_export(released, "net", output);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, "wrote 6 tensors of step 0 to " + output.string() + "\n");
  EXPECT_THAT(outcome.err, HasSubstr(R"(leaving out "the optimizer's parameter 1")"));
  EXPECT_THAT(
      contents_of(output),
      UnorderedElementsAre(
          "wte F32[2, 3] " + raw<float>({0, 1, 2, 3, 4, 5}),
          "head.frozen BF16[2, 3] " +
              raw<std::uint16_t>({0, 0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0}),
          "transposed F16[3, 2] " + raw<std::uint16_t>({0, 0x4200, 0x3c00, 0x4400, 0x4000, 0x4500}),
          "mask as Bool[1] BOOL[2, 3] " + raw<char>({0, 0, 0, 1, 1, 1}),
          "count I64[] " + raw<std::int64_t>({7}), "empty F32[0, 3] "));
}

TEST_F(Export, ListsTheStatesThatExist) {
  const Outcome outcome = run_export(released, "model", output);
  expect_refusal(outcome, 2, R"(has no state "model")");
  EXPECT_THAT(outcome.err, EndsWith(R"(it has "line", "line.optimizer", "net", "net.optimizer")"
                                    "\n"));
}

TEST_F(Export, RefusesStatesThatAreNotTensors) {
  for (const std::string name : {"net.optimizer", "limber.job"}) {
    expect_refusal(run_export(released, name, output), 2, name + "\" holds no named tensors");
  }
  save(1, archived(std::vector<float>{0}));  // which happens to spell format 1, and no tensors
  expect_refusal(run_export(job.path(), "model", output), 2, "holds no named tensors");
  save(2, state_of("z as ComplexDouble[]", std::string(16, 'x')));
  expect_refusal(run_export(job.path(), "model", output), 2, R"("z" is "ComplexDouble")");
}

TEST_F(Export, NeedsAGoodCheckpoint) {
  expect_refusal(run_export(job / "absent", "model", output), 2, "must be a job's directory");
  expect_refusal(run_export(job.path(), "model", output), 1, "has no checkpoint");
  write_file(save(1, state_of("w as Byte[3]", "one")) / "states.bin",
             state_of("w as Byte[3]", "onf"));
  expect_refusal(run_export(job.path(), "model", output), 1, "does not match its checksum");
}

TEST_F(Export, TakesTheNewestGoodCheckpointAndSaysWhich) {
  save(1, state_of("w as Byte[3]", "one"));
  save(2, state_of("w as Byte[3]", "two"));
  const fs::path damaged = save(3, state_of("w as Byte[5]", "three"));
  fs::resize_file(damaged / "states.bin", 1);
  const Outcome outcome = run_export(job.path(), "model", output);
  EXPECT_THAT(outcome.out, HasSubstr("1 tensor of step 2"));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("damaged"), HasSubstr(damaged)));
  EXPECT_THAT(contents_of(output), ElementsAre("w U8[3] two"));
}

TEST_F(Export, RefusesAnOutputThatItCannotOrMustNotWrite) {
  const std::string model = state_of("w as Byte[3]", "one");
  const fs::path states = save(1, model) / "states.bin";
  const auto to = [&](const fs::path& path) { return run_export(job.path(), "model", path); };
  const std::string absent = folder / "absent/model";
  expect_refusal(to(absent), 1, "cannot write \"" + absent + "\"");
  expect_refusal(to(""), 2, "--output is empty");
  expect_refusal(to(folder.path()), 2, "not a regular file");
  fs::create_symlink(output, job / "link");
  expect_refusal(to(job / "link"), 2, "symbolic link");
  expect_refusal(to(fs::relative(states)), 2, "outside the job's checkpoints");
  EXPECT_EQ(read_file(states), model);
  EXPECT_EQ(to(job / "checkpoints.safetensors").status, 0);
}

TEST_F(Export, AWriteThatFailsHalfwayLeavesTheOldFile) {
  save(1, state_of("w as Byte[9000]", std::string(9000, 'x')));
  Process limited(
      [&] {
        std::signal(SIGXFSZ, SIG_IGN);
        const rlimit limit{4096, 4096};
        ::setrlimit(RLIMIT_FSIZE, &limit);
        return ::execl(program("limber").c_str(), "limber", "export", job.path().c_str(), "--state",
                       "model", "--output", output.c_str(), nullptr);
      },
      {});
  expect_refusal({limited.wait(), limited.out(), limited.err()}, 1, "too large");
}

TEST(TensorState, IsNotMistakenForOtherBytes) {
  const std::string good = state_of("w as Short[1, 2]", "abcd");
  ASSERT_TRUE(decode_tensor_state(good));
  for (std::size_t size = 0; size < good.size(); ++size) {
    EXPECT_FALSE(decode_tensor_state(good.substr(0, size))) << size;
  }
  EXPECT_FALSE(decode_tensor_state(good + "x"));
  EXPECT_FALSE(decode_tensor_state("\2" + good.substr(1)));
  EXPECT_FALSE(decode_tensor_state(archived(std::uint32_t{1}, ~std::uint64_t{0})));
  for (const char* label :
       {"", "w", "w[2]", "w as Short", "w as Short[", "w as Short[2", "w as Short[3]",
        "w as Short[1,2]", "w as Short[2]x", "w as Short[2, ]"}) {
    EXPECT_FALSE(decode_tensor_state(state_of(label, "abcd"))) << label;
  }
}

}  // namespace
}  // namespace limber::test
