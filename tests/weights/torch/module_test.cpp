// One source file, since LibTorch's headers are slow to compile.

#include <gmock/gmock.h>
#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include "limber/torch.hpp"
#include "support/cluster.hpp"
#include "support/tools.hpp"
#include "weights/files.hpp"
#include "weights/torch/sample_job.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;
using torch::Tensor;
using Named = std::vector<std::pair<std::string, Tensor>>;

/// A module of these buffers.
struct Buffers : torch::nn::Module {
  explicit Buffers(const Named& tensors) {
    for (const auto& [name, tensor] : tensors) register_buffer(name, tensor);
  }
};

/// As in python_peer.py, with its values multiplied by `scale`.
struct EveryType : torch::nn::Module {
  explicit EveryType(float scale) {
    for (const at::ScalarType type :
         {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn, at::kFloat8_e5m2,
          at::kComplexFloat, at::kLong, at::kInt, at::kShort, at::kChar, at::kUInt64, at::kUInt32,
          at::kUInt16, at::kByte, at::kBool}) {
      register_buffer(c10::toString(type), counting(scale).to(type));
    }
    register_buffer("scalar", torch::tensor(7 * scale));
    register_buffer("empty", torch::empty({0, 3}));
    register_buffer("transposed", counting(scale).t());
    register_parameter("head", register_parameter("wte", counting(scale).div(3)));
  }
};

/// A language model's ends, which share their weights.
struct Tied : torch::nn::Module {
  explicit Tied(float scale) : wte(register_parameter("wte", counting(scale))) {
    const auto head = register_module("head", std::make_shared<torch::nn::Module>());
    head->register_parameter("weight", wte);
    head->register_parameter("bias", Tensor(), /*requires_grad=*/false);
  }

  Tensor wte;
};

void expect_same_tensors(const torch::nn::Module& module, const torch::nn::Module& expected) {
  for (const auto& item : expected.named_parameters()) {
    EXPECT_TRUE(module.named_parameters()[item.key()].equal(item.value())) << item.key();
  }
  for (const auto& item : expected.named_buffers()) {
    const auto widened = [](const Tensor& tensor) { return tensor.to(at::kComplexDouble); };
    EXPECT_TRUE(widened(module.named_buffers()[item.key()]).equal(widened(item.value())))
        << item.key();
  }
}

class ModuleWeights : public testing::Test {
 protected:
  void save(const Named& tensors) const { save_safetensors(Buffers(tensors), path); }

  void expect_refusal(torch::nn::Module& module, const char* problem,
                      const TensorRenamer& rename = {}) const {
    EXPECT_THAT([&] { load_safetensors(module, path, rename); },
                ThrowsMessage<UsageError>(AllOf(HasSubstr(path), HasSubstr(problem))));
  }

  /// Runs a job of one replica, and exports its state "net".
  void run_and_export(const std::function<void(Job&)>& trainer) const {
    Cluster job(1, scratch / "job", [&](int /*rank*/) { return run(trainer); });
    ASSERT_TRUE(job.all_exit_with(0));
    const Outcome outcome = run_export(scratch / "job", "net", path);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  Scratch scratch;
  fs::path path = scratch / "model.safetensors";
};

class PythonPeer : public ModuleWeights {
 protected:
  void SetUp() override {
    const char* const prefix = std::getenv("LIMBER_TORCH_PREFIX");
    LIMBER_NEEDS(prefix != nullptr, "LIMBER_TORCH_PREFIX=$(scripts/torch-env)");
    python_ = fs::path(prefix) / "bin/python";
    LIMBER_NEEDS(
        fs::exists(python_) && run_command({python_, "-c", "import safetensors"}).status == 0,
        "the safetensors package in LIMBER_TORCH_PREFIX");
  }

  [[nodiscard]] Outcome run_peer(const std::string& action) const {
    return run_command({python_, source_path("tests/weights/torch/python_peer.py"), action, path});
  }

 private:
  fs::path python_;
};

TEST_F(PythonPeer, ReadsWhatLimberWrites) {
  save_safetensors(EveryType(1), path);
  const Outcome outcome = run_peer("check");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(PythonPeer, ReadsWhatLimberExports) {
  run_and_export([](Job& job) {
    EveryType net(1);
    torch::optim::SGD optimizer(std::vector{net.parameters()[0]}, 0.1);
    const TorchModel model(job, "net", net, optimizer);
    for ([[maybe_unused]] const int epoch : job.epochs(1)) continue;
  });
  const Outcome outcome = run_peer("check");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(PythonPeer, WritesWhatLimberReads) {
  const Outcome outcome = run_peer("write");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EveryType module(0);
  load_safetensors(module, path);
  expect_same_tensors(module, EveryType(1));
}

TEST_F(ModuleWeights, AnExportIsTheFileThatTheModuleSaves) {
  run_and_export([](Job& job) { SampleJob(1).run(job); });
  save_safetensors(SampleJob(1).net, scratch / "saved");
  EXPECT_EQ(read_file(path), read_file(scratch / "saved"));
}

TEST_F(ModuleWeights, LoadsAnExportOfTheFirstReleasesJob) {
  ASSERT_EQ(run_export(source_path("tests/weights/format1"), "net", path).status, 0);
  SampleJob sample(0);
  load_safetensors(sample.net, path);
  expect_same_tensors(sample.net, SampleJob(1).net);
}

TEST_F(ModuleWeights, ResumesTheFirstReleasesJob) {
  fs::copy(source_path("tests/weights/format1"), scratch / "job", fs::copy_options::recursive);
  run_and_export([](Job& job) {
    SampleJob sample(0);
    sample.run(job);
    expect_same_tensors(sample.net, SampleJob(1).net);
    EXPECT_EQ(sample.temperature.item<float>(), 9);
  });
}

void train(Job& job, TorchModel& /*model*/) {
  for ([[maybe_unused]] const int epoch : job.epochs(1)) continue;
}

// The manual's sample.
void fine_tune(Job& job, torch::nn::Module& net, const fs::path& folder) {
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  if (!job.resumed()) limber::load_safetensors(net, folder / "start.safetensors");
  limber::TorchModel model(job, "net", net, optimizer);
  train(job, model);  // your loop
  if (job.rank() == 0) limber::save_safetensors(net, folder / "tuned.safetensors");
}

TEST_F(ModuleWeights, LoadedWeightsGoThroughAJobAndItsRestart) {
  save_safetensors(Tied(3), scratch / "start.safetensors");
  const std::string start = read_file(scratch / "start.safetensors");
  for (int launch = 0; launch < 2; ++launch) {
    run_and_export([&](Job& job) {
      torch::nn::Module net;
      net.register_parameter("wte", counting(0));
      fine_tune(job, net, scratch.path());
    });
    EXPECT_EQ(read_file(path), start);
    EXPECT_EQ(read_file(scratch / "tuned.safetensors"), start);
    fs::remove(scratch / "start.safetensors");
    fs::remove(scratch / "tuned.safetensors");
  }
}

TEST_F(ModuleWeights, StoresATiedTensorOnceAndLoadsItUnderAnyName) {
  save_safetensors(Tied(1), path);
  EXPECT_THAT(contents_of(path), ElementsAre(StartsWith("wte F32[2, 3]")));

  const auto dotted = [](const std::string& name) { return name == "w" ? "head.weight" : name; };
  for (const Named& file : {Named{{"wte", counting()}}, Named{{"w", counting()}},
                            Named{{"wte", counting()}, {"w", counting()}}}) {
    save(file);
    Tied module(0);
    const void* const memory = module.wte.data_ptr();
    load_safetensors(module, path, dotted);
    expect_same_tensors(module, Tied(1));
    EXPECT_EQ(module.wte.data_ptr(), memory);
    EXPECT_TRUE(module.wte.is_leaf() && module.wte.requires_grad());
  }

  save({{"wte", counting()}, {"w", counting(2)}});
  Tied module(0);
  expect_refusal(module, R"("wte" and "w" differ)", dotted);
  expect_same_tensors(module, Tied(0));
}

TEST_F(ModuleWeights, TellsTiedTensorsFromOtherViewsOfOneStorage) {
  const Tensor flat = counting();
  save({{"first", flat[0]}, {"again", flat[0]}, {"second", flat[1]}});
  EXPECT_THAT(contents_of(path), ElementsAre(StartsWith("first "), StartsWith("second ")));
}

TEST_F(ModuleWeights, ConvertsBetweenFloatingTypes) {
  for (const auto from : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
    const Tensor values = counting(0.3F).to(from);
    save({{"w", values}});
    for (const auto to : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
      Buffers module({{"w", counting(0).to(to)}});
      load_safetensors(module, path);
      EXPECT_EQ(module.buffers()[0].scalar_type(), to);
      EXPECT_TRUE(module.buffers()[0].equal(values.to(to))) << from << " to " << to;
    }
  }
}

TEST_F(ModuleWeights, ARefusedLoadNamesTheTensorAndChangesNothing) {
  const auto zeros = [] { return Named{{"a", counting(0)}, {"b", counting(0)}}; };
  Buffers module(zeros());
  const auto refuses = [&](Named file, const char* problem, const TensorRenamer& rename = {}) {
    file.insert(file.begin(), {"a", counting()});
    save(file);
    expect_refusal(module, problem, rename);
    expect_same_tensors(module, Buffers(zeros()));
  };
  refuses({}, R"(the file lacks "b")");
  refuses({{"b", counting()}, {"c", counting()}}, R"(the module lacks "c")");
  refuses({{"c", counting()}}, R"(the file lacks "b"; the module lacks "c")");
  refuses({{"b", counting()}}, R"("net.b" (the file's "b"))",
          [](const std::string& name) { return "net." + name; });
  refuses({{"b", counting().t()}}, R"("b" is Float[3, 2], but the module's "b" is Float[2, 3])");
  refuses({{"b", counting()[0]}}, R"("b" is Float[3], but)");  // copy_ would broadcast it
  refuses({{"b", counting().to(at::kInt)}}, R"("b" is Int[2, 3], but)");

  Named many = {{"b", counting()}};
  for (char name = 'c'; name < 'm'; ++name) many.emplace_back(std::string(1, name), counting());
  refuses(many, R"("i", "j" and 2 more)");
}

TEST_F(ModuleWeights, AFileThatIsCutWhileItLoadsChangesNothing) {
  save({{"a", counting()}, {"b", counting()}});
  Buffers module({{"a", counting(0)}, {"b", counting(0)}});
  const auto cut = [&](const std::string& name) {
    fs::resize_file(path, fs::file_size(path) - 1);
    return name;
  };
  EXPECT_THAT([&] { load_safetensors(module, path, cut); },
              ThrowsMessage<Error>(HasSubstr("ends early")));
  EXPECT_TRUE(module.buffers()[0].equal(counting(0)));
}

TEST_F(ModuleWeights, RefusesTensorsThatItCannotSetOrStore) {
  save({{"a", counting()}, {"b", counting()}});
  Buffers expanded({{"a", counting(0)}, {"b", torch::zeros({1, 3}).expand({2, 3})}});
  expect_refusal(expanded, R"("b" is an expanded view)");
  EXPECT_TRUE(expanded.buffers()[0].equal(counting(0)));

  EXPECT_THAT([&] { save({{"z", counting().to(at::kComplexDouble)}}); },
              ThrowsMessage<UsageError>(HasSubstr(R"("z" is ComplexDouble)")));
  EXPECT_THAT([&] { save({{"s", counting().to_sparse()}}); },
              ThrowsMessage<UsageError>(HasSubstr(R"("s" is not dense)")));
}

// The manual's sample.
void load_renamed(torch::nn::Module& net, const fs::path& folder) {
  limber::load_safetensors(net, folder / "model.safetensors",
                           [](const std::string& name) -> std::optional<std::string> {
                             if (name.ends_with(".attn.bias")) return std::nullopt;  // skipped
                             return name.starts_with("transformer.") ? name.substr(12) : name;
                           });
}

TEST_F(ModuleWeights, RenamesAndSkips) {
  torch::nn::Module published;
  const auto body = published.register_module("transformer", std::make_shared<torch::nn::Module>());
  body->register_module("attn", std::make_shared<Buffers>(Named{{"bias", counting(2)}}));
  body->register_module("ends", std::make_shared<Tied>(1));
  save_safetensors(published, path);
  torch::nn::Module net;
  const auto ends = net.register_module("ends", std::make_shared<Tied>(0));
  load_renamed(net, scratch.path());
  expect_same_tensors(*ends, Tied(1));
}

}  // namespace
}  // namespace limber::test
