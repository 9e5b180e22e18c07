#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "layout.hpp"
#include "limber/base/error.hpp"
#include "limber/checkpoint/internal/safetensors.hpp"

namespace limber {
namespace {

using checkpoint::Path;

// With a padded header this aligns every tensor, for readers that map the file.
std::vector<std::size_t> widest_elements_first(const std::vector<TensorInfo>& tensors) {
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t index) { return tensors[index].dtype.bytes; });
  return order;
}

std::string encode_header(const std::vector<TensorInfo>& tensors,
                          const std::vector<std::size_t>& order) {
  nlohmann::json header;
  header["__metadata__"]["format"] = "pt";  // transformers asks for it
  std::uint64_t offset = 0;
  for (const std::size_t index : order) {
    const TensorInfo& tensor = tensors[index];
    header[tensor.name] = {{"dtype", tensor.dtype.file_name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  const std::uint64_t length = (text.size() + 7) / 8 * 8;
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

void write_contents(WritableFile& file, const std::vector<TensorInfo>& tensors,
                    const TensorValues& values_of) {
  const std::vector<std::size_t> order = widest_elements_first(tensors);
  file.append(encode_header(tensors, order));
  for (const std::size_t index : order) {
    const std::string_view values = values_of(index);
    if (values.size() != tensors[index].bytes()) {
      throw Error(fmt::format("tensor {} has {} bytes instead of {}",
                              quote_name(tensors[index].name), values.size(),
                              tensors[index].bytes()));
    }
    file.append(values);
  }
  file.sync_and_close();
}

}  // namespace

void write_safetensors(const Path& path, const std::vector<TensorInfo>& tensors,
                       const TensorValues& values_of, FileSystem& files) {
  require_storable(tensors);
  const std::string not_a_file =
      fmt::format("cannot write \"{}\": it is not a regular file", path.string());
  // The rename would replace a device or a pipe.
  std::error_code absent;
  const std::filesystem::file_status status = std::filesystem::status(path, absent);
  if (!path.has_filename() || (exists(status) && !is_regular_file(status))) {
    throw UsageError(not_a_file);
  }

  const Path draft = checkpoint::unique_name(path.string()) + ".tmp";
  try {
    write_contents(*files.create(draft), tensors, values_of);
    if (!files.rename(draft, path)) throw UsageError(not_a_file);
  } catch (...) {
    files.discard(draft);
    throw;
  }
  files.sync_directory(std::filesystem::absolute(path).parent_path());
}

}  // namespace limber
