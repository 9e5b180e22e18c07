#include "model_folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limber/torch.hpp>

#include "config.hpp"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;

constexpr std::array kCarriedFiles{
    "added_tokens.json",       "chat_template.jinja", "generation_config.json", "merges.txt",
    "special_tokens_map.json", "tokenizer.json",      "tokenizer_config.json",  "vocab.json"};
constexpr std::array kWeightSuffixes{".safetensors", ".index.json", ".ckpt.index", ".ckpt",
                                     ".gguf",        ".h5",         ".msgpack",    ".onnx",
                                     ".ot",          ".pt",         ".pth",        ".tflite"};

// A token file may end in .bin too.
bool holds_weights(const std::string& name) {
  return (name.find("model") != std::string::npos && name.ends_with(".bin")) ||
         std::ranges::any_of(kWeightSuffixes, [&](const char* end) { return name.ends_with(end); });
}

// Some files were saved without the head, and so lack the prefix. Older ones hold the causal mask.
std::optional<std::string> name_in_model(const std::string& name) {
  if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) return std::nullopt;
  if (name.starts_with("transformer.") || name.starts_with("lm_head.")) return name;
  return "transformer." + name;
}

void sync_to_disk(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int error = descriptor >= 0 && ::fsync(descriptor) == 0 ? 0 : errno;
  if (descriptor >= 0) ::close(descriptor);
  if (error == 0) return;
  throw std::system_error(error, std::generic_category(), "cannot sync " + path.string());
}

}  // namespace

bool load_weights(torch::nn::Module& model, const fs::path& folder) {
  if (fs::exists(fs::symlink_status(folder / kWeightsFile))) {
    limber::load_safetensors(model, folder / kWeightsFile, name_in_model);
    return true;
  }
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (!holds_weights(file.filename())) continue;
    throw limber::UsageError(fmt::format(
        "'{}' has {}, but the weights must be in one {}; save_pretrained in transformers writes it",
        folder.string(), file.filename().string(), kWeightsFile));
  }
  return false;
}

OutputFolder::OutputFolder(const fs::path& path, fs::path source) : source_(std::move(source)) {
  const auto unfit = [&](const std::string& why) {
    return limber::UsageError(fmt::format("cannot write --output '{}': {}", path.string(), why));
  };
  try {
    path_ = fs::weakly_canonical(fs::absolute(path));
    if (!path_.has_filename()) path_ = path_.parent_path();
    if (path_ == fs::canonical(source_)) throw unfit("it is the --model folder");
    fs::remove(make_staging_folder());
  } catch (const fs::filesystem_error& error) {
    throw unfit(error.code().message());
  }
}

void OutputFolder::write(const torch::nn::Module& model) const {
  const fs::path staging = make_staging_folder();
  std::vector<fs::path> names{kWeightsFile};
  limber::save_safetensors(model, staging / kWeightsFile);
  for (const char* name : kCarriedFiles) {
    if (!fs::exists(source_ / name)) continue;
    fs::copy_file(source_ / name, staging / names.emplace_back(name));
  }
  // Last, since a config alone would pass for a model that starts from random weights.
  copy_config(source_ / kConfigFile, staging / names.emplace_back(kConfigFile));
  for (const fs::path& name : names) sync_to_disk(staging / name);

  if (fs::exists(path_)) {
    for (const fs::path& name : names) fs::rename(staging / name, path_ / name);
    fs::remove(staging);
  } else {
    sync_to_disk(staging);
    fs::rename(staging, path_);
  }
  sync_to_disk(staging.parent_path());
}

// Inside a folder that exists, which may be a mount point. It clears what a killed launch left.
fs::path OutputFolder::make_staging_folder() const {
  fs::path staging = (fs::exists(path_) ? path_ : path_.parent_path()) /
                     fmt::format(".{}.partial", path_.filename().string());
  fs::create_directories(staging.parent_path());
  fs::remove_all(staging);
  fs::create_directory(staging);
  return staging;
}

}  // namespace gpt2
