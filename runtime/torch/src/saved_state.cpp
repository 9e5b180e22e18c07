#include "saved_state.hpp"

#include <torch/nn/module.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

#include "fused_update.hpp"
#include "tensors.hpp"

namespace limber {
namespace {

namespace optim = torch::optim;

constexpr std::uint32_t kFormat = 1;
// Of an optimizer whose parameters' states each end in an optional MomentHistory.
constexpr std::uint32_t kFormatWithHistory = 2;

template <class T>
T read(cereal::BinaryInputArchive& archive) {
  T value{};
  archive(value);
  return value;
}

std::uint32_t read_format(cereal::BinaryInputArchive& archive, std::uint32_t newest) {
  const auto format = read<std::uint32_t>(archive);
  if (format < kFormat || format > newest) {
    throw Error(fmt::format("its format is {}, but this version reads up to {}", format, newest));
  }
  return format;
}

void expect_same(const std::string& saved, const std::string& present) {
  if (saved != present) throw Error(fmt::format("it has {}, but the program {}", saved, present));
}

// Tells whether a tensor is met for the first time.
class Sieve {
 public:
  bool admits(const at::Tensor& tensor) {
    return tensor.defined() && seen_.insert(tensor.unsafeGetTensorImpl()).second;
  }

 private:
  std::unordered_set<const void*> seen_;
};

// What differs between the kinds of optimizer: the fields of a parameter's state, in their saved
// order, and the second moment.
struct SgdKind {
  static constexpr std::string_view kName = "SGD";
  using State = optim::SGDParamState;
  static auto fields(State& state) { return std::tie(state.momentum_buffer()); }
};

template <class Options, class ParamState>
struct AdamLikeKind {
  static constexpr std::string_view kName =
      std::same_as<Options, optim::AdamOptions> ? "Adam" : "AdamW";
  using State = ParamState;
  static auto fields(State& state) {
    return std::tie(state.step(), state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq());
  }
  static SecondMoment moment(State& state, optim::OptimizerOptions& any) {
    const auto& options = static_cast<Options&>(any);
    return {
        .values = state.max_exp_avg_sq().defined() ? state.max_exp_avg_sq() : state.exp_avg_sq(),
        .updates = state.step(),
        .decay = get<1>(options.betas()),
        .epsilon = options.eps()};
  }
};

struct RmsPropKind {
  static constexpr std::string_view kName = "RMSprop";
  using State = optim::RMSpropParamState;
  static auto fields(State& state) {
    return std::tie(state.step(), state.square_avg(), state.momentum_buffer(), state.grad_avg());
  }
  static SecondMoment moment(State& state, optim::OptimizerOptions& any) {
    const auto& options = static_cast<optim::RMSpropOptions&>(any);
    return {.values = state.square_avg(),
            .updates = state.step(),
            .decay = options.alpha(),
            .epsilon = options.eps()};
  }
};

template <class Action>
auto with_kind_of(optim::Optimizer& optimizer, const Action& action) {
  if (dynamic_cast<optim::SGD*>(&optimizer) != nullptr) return action(SgdKind());
  if (dynamic_cast<optim::Adam*>(&optimizer) != nullptr) {
    return action(AdamLikeKind<optim::AdamOptions, optim::AdamParamState>());
  }
  if (dynamic_cast<optim::AdamW*>(&optimizer) != nullptr) {
    return action(AdamLikeKind<optim::AdamWOptions, optim::AdamWParamState>());
  }
  if (dynamic_cast<optim::RMSprop*>(&optimizer) != nullptr) return action(RmsPropKind());
  throw UsageError(fmt::format("the optimizer is a {}, but must be SGD, Adam, AdamW or RMSprop",
                               c10::demangle(typeid(optimizer).name())));
}

struct FieldWriter {
  void operator()(std::int64_t count) const { archive(count); }
  void operator()(const at::Tensor& tensor) const {
    archive(tensor.defined());
    if (tensor.defined()) save_tensor(job, tensor, out);
  }

  Job& job;
  cereal::BinaryOutputArchive& archive;
  std::ostream& out;
};

struct FieldReader {
  void operator()(std::int64_t& count) const { archive(count); }
  void operator()(at::Tensor& tensor) const {
    if (!read<bool>(archive)) return;
    tensor = at::empty_like(parameter.detach());
    load_tensor(job, tensor, in);
  }

  Job& job;
  cereal::BinaryInputArchive& archive;
  std::istream& in;
  const at::Tensor& parameter;
};

// LibTorch neither saves a scheduler's count nor shows it to any but a subclass.
struct SchedulerAccess : optim::LRScheduler {
  static unsigned& count(optim::LRScheduler& scheduler) {
    return scheduler.*&SchedulerAccess::step_count_;
  }
};

}  // namespace

std::vector<std::pair<std::string, at::Tensor>> ModuleState::tensors() const {
  std::vector<std::pair<std::string, at::Tensor>> found;
  Sieve sieve;
  for (const auto& named : {module_.named_parameters(), module_.named_buffers()}) {
    for (const auto& item : named) {
      if (sieve.admits(item.value())) found.emplace_back(item.key(), item.value());
    }
  }
  int index = 0;
  for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (sieve.admits(parameter)) {
        found.emplace_back(fmt::format("the optimizer's parameter {}", index), parameter);
      }
      ++index;
    }
  }
  return found;
}

std::vector<at::Tensor> ModuleState::parameters() const {
  return module_.parameters();
}

std::vector<at::Tensor> ModuleState::buffers() const {
  std::vector<at::Tensor> found;
  Sieve sieve;
  for (const at::Tensor& buffer : module_.buffers()) {
    if (sieve.admits(buffer) && buffer.numel() > 0) found.push_back(buffer);
  }
  return found;
}

void ModuleState::save(std::ostream& out) const {
  cereal::BinaryOutputArchive archive(out);
  const auto named = tensors();
  archive(kFormat, std::uint64_t{named.size()});
  for (const auto& [name, tensor] : named) {
    archive(fmt::format("{} as {}", name, describe(tensor)));
    save_tensor(job_, tensor, out);
  }
}

void ModuleState::load(std::istream& in) {
  cereal::BinaryInputArchive archive(in);
  read_format(archive, kFormat);
  const auto named = tensors();
  expect_same(fmt::format("{} tensors", read<std::uint64_t>(archive)),
              fmt::format("{} tensors", named.size()));
  for (const auto& [name, tensor] : named) {
    expect_same(read<std::string>(archive), fmt::format("{} as {}", name, describe(tensor)));
    load_tensor(job_, tensor, in);
  }
}

OptimizerState::OptimizerState(Job& job, optim::Optimizer& optimizer, optim::LRScheduler* scheduler)
    : job_(job), optimizer_(optimizer), scheduler_(scheduler) {
  with_kind_of(optimizer, [](auto /*kind*/) {});
}

std::vector<at::Tensor> OptimizerState::trainable() const {
  std::vector<at::Tensor> found;
  Sieve sieve;
  for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.requires_grad() && sieve.admits(parameter)) found.push_back(parameter);
    }
  }
  return found;
}

void OptimizerState::clear_gradients() const {
  for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) parameter.mutable_grad().reset();
  }
}

void OptimizerState::step(const UpdateScaling& scaling, bool fuse) {
  const PlainArithmetic plain;
  moment_scaling_.step(optimizer_, scaling, [&] {
    if (!fuse || !try_fused_step(optimizer_)) optimizer_.step();
  });
}

bool OptimizerState::has_second_moment() const {
  return dynamic_cast<optim::SGD*>(&optimizer_) == nullptr;
}

std::vector<SecondMoment> OptimizerState::second_moments() const {
  std::vector<SecondMoment> moments;
  with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
    if constexpr (!std::same_as<Kind, SgdKind>) {
      for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
        for (const at::Tensor& parameter : group.params()) {
          auto* state = find_state<typename Kind::State>(optimizer_, parameter);
          if (state == nullptr) continue;
          SecondMoment& moment = moments.emplace_back(Kind::moment(*state, group.options()));
          moment.parameter = parameter;
          moment.history = moment_scaling_.history(parameter).value_or(MomentHistory());
        }
      }
    }
  });
  return moments;
}

std::string OptimizerState::outline() const {
  std::vector<std::size_t> sizes;
  for (const auto& group : optimizer_.param_groups()) sizes.push_back(group.params().size());
  return fmt::format(
      "{} with groups of {} parameters",
      with_kind_of(optimizer_, []<class Kind>(Kind /*kind*/) { return Kind::kName; }),
      fmt::join(sizes, ", "));
}

void OptimizerState::save(std::ostream& out) const {
  cereal::BinaryOutputArchive archive(out);
  const std::uint64_t count = scheduler_ == nullptr ? 0 : SchedulerAccess::count(*scheduler_);
  const bool has_history = !moment_scaling_.empty();
  archive(has_history ? kFormatWithHistory : kFormat, outline(), count);
  with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
    const FieldWriter write{job_, archive, out};
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      archive(group.options().get_lr());
      for (const at::Tensor& parameter : group.params()) {
        auto* state = find_state<typename Kind::State>(optimizer_, parameter);
        archive(state != nullptr);
        if (state == nullptr) continue;
        std::apply([&](auto&... fields) { (write(fields), ...); }, Kind::fields(*state));
        const std::optional<MomentHistory> history = moment_scaling_.history(parameter);
        if (has_history) archive(history.has_value());
        if (history) archive(*history);
      }
    }
  });
}

void OptimizerState::load(std::istream& in) {
  cereal::BinaryInputArchive archive(in);
  const bool has_history = read_format(archive, kFormatWithHistory) == kFormatWithHistory;
  expect_same(read<std::string>(archive), outline());
  const auto count = static_cast<unsigned>(read<std::uint64_t>(archive));
  if (scheduler_ != nullptr) SchedulerAccess::count(*scheduler_) = count;
  optimizer_.state().clear();
  moment_scaling_ = {};
  with_kind_of(optimizer_, [&]<class Kind>(Kind /*kind*/) {
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      group.options().set_lr(read<double>(archive));
      for (const at::Tensor& parameter : group.params()) {
        if (!read<bool>(archive)) continue;
        auto state = std::make_unique<typename Kind::State>();
        const FieldReader fill{job_, archive, in, parameter};
        std::apply([&](auto&... fields) { (fill(fields), ...); }, Kind::fields(*state));
        if (has_history && read<bool>(archive)) {
          moment_scaling_.restore(parameter, read<MomentHistory>(archive));
        }
        optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
      }
    }
  });
}

}  // namespace limber
