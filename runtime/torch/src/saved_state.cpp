#include "saved_state.hpp"

#include <fmt/ranges.h>

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <sstream>

#include "serial.hpp"

namespace limber {
namespace {

constexpr std::uint32_t kFormat = 1;
constexpr std::string_view kOptimizersOwn = "the optimizer's parameter ";

std::string label_of(const std::string& name, const at::Tensor& tensor) {
  return fmt::format("{} as {}", name, describe(tensor));
}

template <class Kind>
void add_if_table(const torch::nn::Module& module, std::vector<ModuleState::Table>& tables) {
  if (const auto* table = dynamic_cast<const Kind*>(&module)) {
    tables.push_back(
        {table->weight, table->options.sparse(), table->options.max_norm().has_value()});
  }
}

}  // namespace

NamedTensors ModuleState::tensors() const {
  NamedTensors found;
  Sieve sieve;
  for (const auto& named : {module_.named_parameters(), module_.named_buffers()}) {
    for (const auto& item : named) {
      if (sieve.admits(item.value())) found.emplace_back(item.key(), item.value());
    }
  }
  int index = 0;
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (sieve.admits(parameter)) {
        found.emplace_back(fmt::format("{}{}", kOptimizersOwn, index), parameter);
      }
      ++index;
    }
  }
  return found;
}

at::Tensor ModuleState::find(const std::string& name) const {
  for (const auto& named : {module_.named_parameters(), module_.named_buffers()}) {
    if (const at::Tensor* tensor = named.find(name)) return *tensor;
  }
  return {};
}

std::vector<at::Tensor> ModuleState::parameters() const {
  return module_.parameters();
}

std::vector<at::Tensor> ModuleState::buffers() const {
  return module_.buffers();
}

std::vector<ModuleState::Table> ModuleState::tables() const {
  std::vector<Table> found;
  const auto visit = [&](const torch::nn::Module& module) {
    add_if_table<torch::nn::EmbeddingImpl>(module, found);
    add_if_table<torch::nn::EmbeddingBagImpl>(module, found);
  };
  visit(module_);
  for (const auto& inner : module_.modules(/*include_self=*/false)) visit(*inner);
  return found;
}

void ModuleState::restore_added() {
  if (awaited_.empty()) return;
  for (const auto& [name, tensor] : tensors()) {
    const auto saved = std::ranges::find_if(awaited_, [start = name + " as "](const auto& one) {
      return one.first.starts_with(start);
    });
    if (saved == awaited_.end()) continue;
    expect_same(saved->first, label_of(name, tensor));
    std::stringstream bytes;
    cereal::BinaryOutputArchive archive(bytes);
    archive(saved->second);
    load_tensor(job_, tensor, bytes);
    awaited_.erase(saved);
  }
}

void ModuleState::save(std::ostream& out) const {
  cereal::BinaryOutputArchive archive(out);
  const NamedTensors named = tensors();
  archive(kFormat, std::uint64_t{named.size() + awaited_.size()});
  for (const auto& [name, tensor] : named) {
    archive(label_of(name, tensor));
    save_tensor(job_, tensor, out);
  }
  for (const auto& [label, bytes] : awaited_) archive(label, bytes);
}

// The optimizer's own parameters come and go with its groups, which its state checks.
void ModuleState::load(std::istream& in) {
  cereal::BinaryInputArchive archive(in);
  read_format(archive, kFormat);
  NamedTensors named = tensors();
  const std::string present = fmt::format("{} tensors", named.size());
  std::erase_if(named, [](const auto& one) { return one.first.starts_with(kOptimizersOwn); });
  const auto count = read<std::uint64_t>(archive);
  const auto refuse = [&] {
    throw Error(fmt::format("it has {} tensors, but the program {}", count, present));
  };
  if (count < named.size()) refuse();
  for (const auto& [name, tensor] : named) {
    expect_same(read<std::string>(archive), label_of(name, tensor));
    load_tensor(job_, tensor, in);
  }
  awaited_.clear();
  for (std::uint64_t at = named.size(); at < count; ++at) {
    auto label = read<std::string>(archive);
    if (!label.starts_with(kOptimizersOwn)) refuse();
    awaited_.emplace_back(std::move(label), read<std::string>(archive));
  }
  restore_added();
}

}  // namespace limber
