#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <map>

#include "limber/checkpoint/internal/safetensors.hpp"
#include "limber/torch.hpp"

namespace limber {
namespace {

/// A parameter or buffer. A tied one has several names.
struct ModuleTensor {
  std::vector<std::string> names;
  at::Tensor tensor;
};

/// A tensor of the file, and the tensor of the module that it goes to.
struct Match {
  std::size_t source = 0;
  std::size_t target = 0;
};

// set_data ties two tensors without making them one object.
bool are_tied(const at::Tensor& left, const at::Tensor& right) {
  return left.is_same(right) ||
         (left.numel() > 0 && left.is_alias_of(right) && left.dtype() == right.dtype() &&
          left.storage_offset() == right.storage_offset() && left.sizes() == right.sizes() &&
          left.strides() == right.strides());
}

std::vector<ModuleTensor> tensors_of(const torch::nn::Module& module) {
  std::vector<ModuleTensor> found;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      if (!item.value().defined()) continue;
      if (item.value().layout() != at::kStrided) {
        throw UsageError(fmt::format("tensor {} is not dense, as safetensors needs it to be",
                                     quote_name(item.key())));
      }
      const auto tied = std::ranges::find_if(
          found, [&](const ModuleTensor& other) { return are_tied(other.tensor, item.value()); });
      if (tied == found.end()) {
        found.push_back({{item.key()}, item.value()});
      } else {
        tied->names.push_back(item.key());
      }
    }
  }
  return found;
}

at::ScalarType scalar_type_of(const TensorInfo& tensor) {
  for (int index = 0; index < c10::NumScalarTypes; ++index) {
    const auto type = static_cast<at::ScalarType>(index);
    if (c10::toString(type) == tensor.dtype.torch_name) return type;
  }
  throw UsageError(fmt::format("tensor {} is {}, which this LibTorch lacks",
                               quote_name(tensor.name), tensor.dtype.file_name));
}

std::span<char> bytes_of(const at::Tensor& dense_on_host) {
  return {static_cast<char*>(dense_on_host.data_ptr()), dense_on_host.nbytes()};
}

void require_fit(const TensorInfo& source, const std::string& name, const at::Tensor& target) {
  const at::ScalarType type = scalar_type_of(source);
  const bool converts =
      type == target.scalar_type() || (at::isFloatingType(type) && target.is_floating_point());
  if (!converts || target.sizes() != at::IntArrayRef(source.shape)) {
    throw UsageError(
        fmt::format("tensor {} is {}[{}], but the module's {} is {}[{}]", quote_name(source.name),
                    source.dtype.torch_name, fmt::join(source.shape, ", "), quote_name(name),
                    c10::toString(target.scalar_type()), fmt::join(target.sizes().vec(), ", ")));
  }
  if (at::has_internal_overlap(target) == at::MemOverlap::Yes) {
    throw UsageError(fmt::format("the module's {} is an expanded view; register a clone() of it",
                                 quote_name(name)));
  }
}

std::string first_few(const std::vector<std::string>& items) {
  constexpr std::size_t kShown = 8;
  if (items.size() <= kShown) return fmt::format("{}", fmt::join(items, ", "));
  return fmt::format("{} and {} more", fmt::join(std::span(items).first(kShown), ", "),
                     items.size() - kShown);
}

// Both lists at once, since side by side they show how the names differ.
void require_none(const std::vector<std::string>& missing, const std::vector<std::string>& extra) {
  std::vector<std::string> problems;
  if (!missing.empty()) problems.push_back("the file lacks " + first_few(missing));
  if (!extra.empty()) problems.push_back("the module lacks " + first_few(extra));
  if (problems.empty()) return;
  throw UsageError(fmt::format("{}{}", fmt::join(problems, "; "),
                               extra.empty() ? "" : "; a TensorRenamer can rename or skip those"));
}

/// In the file's order, with at least one for each target.
std::vector<Match> match_tensors(const std::vector<TensorInfo>& sources,
                                 const std::vector<ModuleTensor>& targets,
                                 const TensorRenamer& rename) {
  std::map<std::string, std::size_t> target_named;
  for (std::size_t target = 0; target < targets.size(); ++target) {
    for (const std::string& name : targets[target].names) target_named[name] = target;
  }
  std::vector<Match> matches;
  std::vector<bool> matched(targets.size());
  std::vector<std::string> extra;
  for (std::size_t source = 0; source < sources.size(); ++source) {
    const std::string& name_in_file = sources[source].name;
    const std::optional<std::string> name = rename ? rename(name_in_file) : name_in_file;
    if (!name) continue;
    if (const auto found = target_named.find(*name); found != target_named.end()) {
      require_fit(sources[source], *name, targets[found->second].tensor);
      matches.push_back({source, found->second});
      matched[found->second] = true;
    } else if (*name == name_in_file) {
      extra.push_back(quote_name(*name));
    } else {
      extra.push_back(
          fmt::format("{} (the file's {})", quote_name(*name), quote_name(name_in_file)));
    }
  }
  std::vector<std::string> missing;
  for (std::size_t target = 0; target < targets.size(); ++target) {
    if (!matched[target]) missing.push_back(quote_name(targets[target].names.front()));
  }
  require_none(missing, extra);
  return matches;
}

/// Each target's new values, on the host and in its own type.
std::vector<at::Tensor> read_values(SafetensorsReader& file,
                                    const std::vector<ModuleTensor>& targets,
                                    const std::vector<Match>& matches) {
  std::vector<at::Tensor> values(targets.size());
  for (const auto& [source, target] : matches) {
    const TensorInfo& info = file.tensors()[source];
    const at::Tensor stored = at::empty(info.shape, scalar_type_of(info));
    file.read(source, bytes_of(stored));
    const at::Tensor converted = stored.to(targets[target].tensor.scalar_type());
    if (values[target].defined() &&
        !std::ranges::equal(bytes_of(values[target]), bytes_of(converted))) {
      const Match& first = *std::ranges::find(matches, target, &Match::target);
      throw UsageError(fmt::format("tensors {} and {} differ, but are one tensor in the module",
                                   quote_name(file.tensors()[first.source].name),
                                   quote_name(info.name)));
    }
    values[target] = converted;
  }
  return values;
}

TensorInfo info_of(const ModuleTensor& named) {
  const std::string& name = named.names.front();
  const char* const type = c10::toString(named.tensor.scalar_type());
  if (const auto dtype = dtype_with_torch_name(type)) {
    return {name, *dtype, named.tensor.sizes().vec()};
  }
  throw UsageError(
      fmt::format("tensor {} is {}, which safetensors cannot hold", quote_name(name), type));
}

}  // namespace

void load_safetensors(torch::nn::Module& module, const std::filesystem::path& path,
                      const TensorRenamer& rename) {
  const c10::NoGradGuard no_grad;
  SafetensorsReader file(path);
  const std::vector<ModuleTensor> targets = tensors_of(module);
  // All is read before anything is set, so that even a failing disk leaves the module as it was.
  std::vector<at::Tensor> values;
  try {
    values = read_values(file, targets, match_tensors(file.tensors(), targets, rename));
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("cannot load {}: {}", path.string(), error.what()));
  }
  for (std::size_t at = 0; at < targets.size(); ++at) targets[at].tensor.copy_(values[at]);
}

void save_safetensors(const torch::nn::Module& module, const std::filesystem::path& path) {
  const c10::NoGradGuard no_grad;
  const std::vector<ModuleTensor> tensors = tensors_of(module);
  std::vector<TensorInfo> infos(tensors.size());
  std::ranges::transform(tensors, infos.begin(), info_of);
  at::Tensor on_host;
  write_safetensors(path, infos, [&](std::size_t index) {
    const at::Tensor& tensor = tensors[index].tensor;
    on_host = at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
    const std::span<char> bytes = bytes_of(on_host);
    return std::string_view(bytes.data(), bytes.size());
  });
}

}  // namespace limber
