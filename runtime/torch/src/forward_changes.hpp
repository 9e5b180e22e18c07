#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "drift_watch.hpp"
#include "limber/base/internal/check.hpp"
#include "merged_tensors.hpp"
#include "saved_state.hpp"
#include "shared_buffers.hpp"

namespace limber {

/// Collective. Makes the companions that keep what a forward pass changes equal on all ranks. They
/// take part in every step for as long as the caller keeps them.
inline std::vector<std::shared_ptr<StepCompanion>> share_forward_changes(
    Job& job, const std::string& model, const ModuleState& module,
    const std::vector<std::pair<std::string, Merge>>& named_rules, at::Device device) {
  const JobView runtime(job);
  std::unordered_map<const void*, Merge> rules;
  for (const at::Tensor& buffer : module.buffers()) {
    rules[buffer.unsafeGetTensorImpl()] = Merge::kMean;
  }
  if (job.replicas() > 1) {
    for (const ModuleState::Table& table : module.tables()) {
      if (table.renormed) rules[table.weight.unsafeGetTensorImpl()] = Merge::kAnyRank;
    }
  }
  for (const auto& [name, rule] : named_rules) {
    const at::Tensor tensor = module.find(name);
    require(tensor.defined(), "a name in TorchOptions::merge", fmt::format("\"{}\"", name),
            fmt::format("be that of a buffer or parameter of model \"{}\", as named_buffers() and "
                        "named_parameters() give it",
                        model));
    rules[tensor.unsafeGetTensorImpl()] = rule;
  }

  NamedTensors averaged;
  NamedTensors watched;
  std::vector<std::pair<at::Tensor, Merge>> merged;
  for (const auto& [name, tensor] : module.tensors()) {
    if (tensor.numel() == 0) continue;
    const auto rule = rules.find(tensor.unsafeGetTensorImpl());
    if (rule == rules.end()) {
      watched.emplace_back(name, tensor);
    } else if (rule->second == Merge::kMean) {
      averaged.emplace_back(name, tensor);
    } else {
      merged.emplace_back(tensor, rule->second);
    }
  }

  std::vector<std::shared_ptr<StepCompanion>> companions;
  if (runtime.checks_divergence()) {
    companions.push_back(std::make_shared<DriftWatch>(job, model, watched));
  }
  if (!averaged.empty()) {
    companions.push_back(std::make_shared<SharedBuffers>(job, model, averaged, device));
  }
  if (!merged.empty()) {
    companions.push_back(std::make_shared<MergedTensors>(runtime.plane(), merged));
  }
  for (const auto& companion : companions) runtime.add(companion);
  return companions;
}

}  // namespace limber
