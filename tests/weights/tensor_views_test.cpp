#include <gmock/gmock.h>

#include <array>
#include <csignal>
#include <sstream>

#include "limber/checkpoint/internal/survey.hpp"
#include "limber/checkpoint/internal/tensor_state.hpp"
#include "limber/limber.hpp"
#include "support/cluster.hpp"
#include "weights/files.hpp"

namespace limber::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

template <class Values>
concept Addable = requires(TensorViews views) { views.add("w", std::declval<Values>(), {}); };
static_assert(Addable<std::vector<float>&> && Addable<std::span<float>>);
static_assert(!Addable<std::vector<float>>, "a temporary would dangle");

std::string saved(const TensorViews& views) {
  std::ostringstream out;
  views.save(out);
  return out.str();
}

void load(TensorViews& views, const std::string& bytes) {
  std::istringstream in(bytes);
  views.load(in);
}

template <class Element>
std::string dtype_when_saved() {
  std::array<Element, 2> values{};
  TensorViews views;
  views.add("w", values, {2});
  return std::string(decode_tensor_state(saved(views)).value().at(0).info.dtype.file_name);
}

template <class... Elements>
std::vector<std::string> dtypes_when_saved() {
  return {dtype_when_saved<Elements>()...};
}

TEST(TensorViews, TakeTheDtypeFromTheElements) {
  EXPECT_THAT((dtypes_when_saved<float, double, bool>()), ElementsAre("F32", "F64", "BOOL"));
  EXPECT_THAT((dtypes_when_saved<std::int8_t, std::int16_t, std::int32_t, std::int64_t>()),
              ElementsAre("I8", "I16", "I32", "I64"));
  EXPECT_THAT((dtypes_when_saved<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>()),
              ElementsAre("U8", "U16", "U32", "U64"));
}

TEST(TensorViews, KeepNamedDtypesScalarsAndEmptyTensors) {
  std::vector<std::uint16_t> halves = {0x3f80, 0x4000};
  std::vector<float> none;
  double scalar = 7;
  TensorViews views;
  views.add("halves", halves, {1, 2}, "BF16");
  views.add("none", none, {0, 3});
  views.add("scalar", std::span(&scalar, 1), {});
  const std::string bytes = saved(views);
  const auto tensors = decode_tensor_state(bytes).value();
  EXPECT_EQ(label_of(tensors.at(0).info), "halves as BFloat16[1, 2]");
  EXPECT_EQ(label_of(tensors.at(1).info), "none as Float[0, 3]");
  EXPECT_EQ(label_of(tensors.at(2).info), "scalar as Double[]");
  scalar = halves[1] = 0;
  load(views, bytes);
  EXPECT_THAT(halves, ElementsAre(0x3f80, 0x4000));
  EXPECT_EQ(scalar, 7);
}

TEST(TensorViews, ReadAndWriteTheBytesOfAReleasedTorchModel) {
  const std::string released =
      survey_checkpoints(source_path("tests/weights/format1")).newest.value().states.at("line");
  std::vector<float> flat(8);
  TensorViews views;
  views.add("weight", std::span(flat).first(6), {2, 3});
  views.add("bias", std::span(flat).last(2), {2});
  load(views, released);
  EXPECT_THAT(flat, ElementsAre(0, 1, 2, 3, 4, 5, -1, -2));
  EXPECT_EQ(saved(views), released);
}

TEST(TensorViews, RefuseAMistakeWhenItIsAdded) {
  std::vector<float> six(6);
  TensorViews views;
  views.add("a", six, {6});
  const auto refuses = [&](const std::string& name, const std::vector<std::int64_t>& shape,
                           const char* dtype, const char* problem) {
    EXPECT_THAT([&] { views.add(name, six, shape, dtype); },
                ThrowsMessage<UsageError>(HasSubstr(problem)));
  };
  refuses("a", {6}, "F32", R"("a", but must differ)");
  refuses("b", {2, 4}, "F32", R"("b as Float[2, 4]" takes 32 bytes, but its memory has 24)");
  refuses("b", {-2, -3}, "F32", "impossible shape");
  refuses("b", {6}, "float", R"(unknown dtype "float")");
  refuses("__metadata__", {6}, "F32", "reserves");
  refuses(std::string(70'000, 'b'), {6}, "F32", "be shorter");
  EXPECT_EQ(decode_tensor_state(saved(views)).value().size(), 1);
  refuses("b", {6}, "F32", R"("b" must be added before job.track)");
}

TEST(TensorViews, NameWhatDiffersFromTheSavedState) {
  std::vector<float> six(6);
  const auto views_of = [&](std::string_view names, const std::vector<std::int64_t>& shape) {
    TensorViews views;
    for (const char name : names) views.add({name}, six, shape);
    return views;
  };
  const auto refuses = [](TensorViews views, const std::string& bytes, const char* problem) {
    EXPECT_THAT([&] { load(views, bytes); }, ThrowsMessage<Error>(HasSubstr(problem)));
  };
  const std::string bytes = saved(views_of("ab", {2, 3}));
  refuses(views_of("ab", {3, 2}), bytes,
          R"("a as Float[2, 3]", but the program "a as Float[3, 2]")");
  refuses(views_of("abc", {2, 3}), bytes, R"(it lacks tensor "c as)");
  refuses(views_of("a", {2, 3}), bytes, R"(the program lacks tensor "b as)");
  refuses(views_of("a", {6}), std::string(40, 'x'), "not saved by TensorViews");
  refuses(views_of("a", {6}), bytes.substr(0, 12) + std::string(40, 'x'), "not saved by");
}

struct Indices {
  [[nodiscard]] static std::int64_t size() { return 64; }
  static std::size_t fetch(std::span<const std::int64_t> indices) { return indices.size(); }
};

// Every parameter counts the steps, so a file that mixed two checkpoints would show it.
void count_steps(Job& job) {
  std::vector<float> parameters(10 * 784 + 10);
  limber::TensorViews tensors;
  tensors.add("linear.weight", std::span(parameters).first(7840), {10, 784});
  tensors.add("linear.bias", std::span(parameters).last(10), {10});
  const auto saved_model = job.track("model", tensors);

  Gradients grads(job, 1);
  Indices data;
  DataLoader train(job, "train", data, {.batch_size = 8});
  for ([[maybe_unused]] const int epoch : job.epochs(1'000'000)) {
    for (auto& step : train) {
      if (!step.reduce(grads)) continue;
      for (float& parameter : parameters) ++parameter;
    }
  }
}

TEST(TensorViews, ExportWholeStepsBesideAJobThatSavesPrunesAndResumes) {
  const Scratch scratch;
  const std::string directory = scratch / "job";
  const std::string output = scratch / "model.safetensors";
  std::int64_t exported = 0;
  const auto exports_a_later_step = [&] {
    const Outcome outcome = run_export(directory, "model", output);
    EXPECT_EQ(outcome.err, "");
    const std::int64_t step = std::stoll(outcome.out.substr(outcome.out.find("step ") + 5));
    const auto steps = [&](int count) { return raw(std::vector(count, static_cast<float>(step))); };
    EXPECT_TRUE(contents_of(output) == (std::vector{"linear.weight F32[10, 784] " + steps(7840),
                                                    "linear.bias F32[10] " + steps(10)}))
        << "at step " << step;
    return std::exchange(exported, step) < step;
  };
  for (const int replicas : {2, 1}) {
    Cluster job(replicas, directory, [](int /*rank*/) { return run(count_steps); },
                {{"LIMBER_CHECKPOINT_EVERY_STEPS", "1"}, {"LIMBER_CHECKPOINT_KEEP", "1"}});
    ASSERT_TRUE(eventually([&] { return newest_checkpoint_step(directory) > exported; }))
        << job.output();
    for (int round = 0; round < 10; ++round) ASSERT_TRUE(eventually(exports_a_later_step));
    job[0].signal(SIGTERM);
    ASSERT_TRUE(job.all_exit_with(exit_code::kStopped));
    exports_a_later_step();
    EXPECT_EQ(newest_checkpoint_step(directory), exported);
  }
}

}  // namespace
}  // namespace limber::test
