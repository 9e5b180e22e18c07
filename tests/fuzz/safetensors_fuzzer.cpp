// Feeds the safetensors reader. An input is a header, a zero byte, and the tensors' values.

#include <cstdlib>
#include <map>

#include "checkpoint/memory_file_system.hpp"
#include "limber/checkpoint/internal/safetensors.hpp"

namespace {

using namespace limber;
using namespace std::string_view_literals;

constexpr std::string_view kGoodInput =
    R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},)"
    R"("b":{"dtype":"BF16","shape":[],"data_offsets":[8,10]},)"
    R"("c":{"dtype":"U8","shape":[0,3],"data_offsets":[10,10]}})"
    "\0abcdefghij"sv;

void check(bool holds) {
  if (!holds) std::abort();
}

std::map<std::string, std::string> values_by_name(SafetensorsReader& reader) {
  std::map<std::string, std::string> values;
  for (const TensorInfo& tensor : reader.tensors()) {
    const std::size_t index = values.size();
    check(!values.contains(tensor.name));
    reader.read(index, values[tensor.name] = std::string(tensor.bytes(), '\0'));
  }
  return values;
}

void read_file(std::string_view bytes) {
  test::MemoryFileSystem disk;
  disk.create_directories("/model");
  disk.create("/model/given")->append(bytes);
  std::optional<SafetensorsReader> reader;
  try {
    reader.emplace("/model/given", disk);
  } catch (const UsageError& error) {
    check(std::string_view(error.what()).starts_with("cannot read /model/given: "));
    return;
  }
  // What it accepts is all there, and survives being written again.
  const auto values = values_by_name(*reader);
  const std::vector<TensorInfo>& tensors = reader->tensors();
  write_safetensors(
      "/model/copy", tensors,
      [&](std::size_t index) { return std::string_view(values.at(tensors[index].name)); }, disk);
  SafetensorsReader copy("/model/copy", disk);
  check(values_by_name(copy) == values);
}

// Few mutations keep the header's length true, so it is put in front here.
void read_input(std::string_view input) {
  const std::string_view header = input.substr(0, input.find('\0'));
  const std::uint64_t length = header.size();
  read_file(std::string(reinterpret_cast<const char*>(&length), sizeof length)
                .append(header)
                .append(input.substr(std::min(input.size(), header.size() + 1))));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_file(input);
  read_input(input);

  // The same input as an edit of a good file, so that no seed corpus is needed: one byte of
  // position, one of length to remove, and the text to insert.
  if (size >= 2) {
    read_input(
        std::string(kGoodInput).replace(data[0] % kGoodInput.size(), data[1], input.substr(2)));
  }
  return 0;
}
