#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "limber/base/internal/check.hpp"
#include "limber/checkpoint/internal/safetensors.hpp"

namespace limber {
namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // as in the format's own reader
// Bounds the memory that the tree of one tensor, or of the metadata, can take.
constexpr std::size_t kMaxTokensInEntry = 100'000;
constexpr std::string_view kMetadata = "__metadata__";

struct Entry {
  TensorInfo tensor;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

std::string read_header_text(ReadableFile& file) {
  std::uint64_t length = 0;
  if (file.size() < sizeof length) {
    throw Error(fmt::format("it has {} bytes, too few for a safetensors file", file.size()));
  }
  file.read({reinterpret_cast<char*>(&length), sizeof length});
  if (length > file.size() - sizeof length) {
    throw Error(fmt::format(
        "it is truncated, or not a safetensors file: its {} bytes cannot hold a header of {}",
        file.size(), length));
  }
  if (length > kMaxHeaderBytes) {
    throw Error(fmt::format("its header of {} bytes is longer than the limit of {}", length,
                            kMaxHeaderBytes));
  }
  std::string text(length, '\0');
  file.read(text);
  return text;
}

std::vector<std::int64_t> counts_at(const json& fields, const char* key, const std::string& name) {
  const auto is_count = [](const json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  const auto list = fields.find(key);
  if (list == fields.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    throw Error(fmt::format("tensor {} needs \"{}\", a list of whole numbers from 0 to 2^63 - 1",
                            quote_name(name), key));
  }
  return list->get<std::vector<std::int64_t>>();
}

Dtype dtype_at(const json& fields, const std::string& name) {
  const auto text = fields.find("dtype");
  if (text == fields.end() || !text->is_string()) {
    throw Error(fmt::format("tensor {} needs \"dtype\", a string", quote_name(name)));
  }
  const auto& file_name = text->get_ref<const std::string&>();
  if (const auto dtype = dtype_with_file_name(file_name)) return *dtype;
  throw Error(
      fmt::format("tensor {} has the unknown dtype {}", quote_name(name), quote_name(file_name)));
}

Entry decode_entry(const std::string& name, const json& fields) {
  const TensorInfo tensor{name, dtype_at(fields, name), counts_at(fields, "shape", name)};
  const std::vector<std::int64_t> offsets = counts_at(fields, "data_offsets", name);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw Error(
        fmt::format("the offsets of tensor {} are not a begin and an end", quote_name(name)));
  }
  const std::uint64_t begin = offsets[0];
  const std::uint64_t end = offsets[1];
  if (end - begin != tensor.bytes()) {
    throw Error(fmt::format("tensor {} is {}[{}], which takes {} bytes, but its offsets span {}",
                            quote_name(name), tensor.dtype.file_name, fmt::join(tensor.shape, ", "),
                            tensor.bytes(), end - begin));
  }
  return {tensor, begin, end};
}

void check_metadata(const json& metadata) {
  if (metadata.is_null()) return;
  const auto is_string = [](const json& value) { return value.is_string(); };
  if (!metadata.is_object() || !std::all_of(metadata.begin(), metadata.end(), is_string)) {
    throw Error(fmt::format("its \"{}\" is not an object of strings", kMetadata));
  }
}

/// Takes each entry from the JSON parser as it ends. A whole tree would hide repeated keys, and
/// could take many times the header's size.
class EntryCollector {
 public:
  /// Whether the parser should keep what it has read.
  bool operator()(int depth, json::parse_event_t event, const json& parsed) {
    using enum json::parse_event_t;
    if (depth == 1 && event == key) {
      begin_entry(parsed.get<std::string>());
    } else if (depth == 1 && event != object_start && event != array_start) {
      end_entry(parsed);
      return false;
    } else if (depth > 1 && ++tokens_ > kMaxTokensInEntry) {
      throw Error(fmt::format("the header's entry {} is too long", quote_name(name_)));
    } else if (depth == 2 && event == key && !fields_.insert(parsed.get<std::string>()).second) {
      throw Error(fmt::format("the header's entry {} has {} twice", quote_name(name_),
                              quote_name(parsed.get<std::string>())));
    }
    return true;
  }

  std::vector<Entry> take() { return std::move(entries_); }

 private:
  void begin_entry(std::string name) {
    name_ = std::move(name);
    if (!names_.insert(name_).second) {
      throw Error(fmt::format("its header lists {} twice", quote_name(name_)));
    }
    fields_.clear();
    tokens_ = 0;
  }

  void end_entry(const json& fields) {
    if (name_ == kMetadata) return check_metadata(fields);
    entries_.push_back(decode_entry(name_, fields));
  }

  std::vector<Entry> entries_;
  std::set<std::string> names_;
  std::string name_;  // of the entry being read, as are the next two
  std::set<std::string> fields_;
  std::size_t tokens_ = 0;
};

std::vector<Entry> decode_header(const std::string& text) {
  // The parser would take a zero byte for the end of the text.
  if (!text.starts_with('{') || text.find('\0') != std::string::npos) {
    throw Error("its header is not a JSON object");
  }
  EntryCollector collector;
  try {
    std::ignore = json::parse(text, std::ref(collector));
  } catch (const json::parse_error& error) {
    throw Error(fmt::format("its header is not valid JSON at byte {}", error.byte));
  } catch (const json::out_of_range&) {
    throw Error("its header holds a number that is out of range");
  }
  return collector.take();
}

std::vector<TensorInfo> in_order_of_data(std::vector<Entry> entries, std::uint64_t data_bytes) {
  std::ranges::stable_sort(entries, {},
                           [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  std::vector<TensorInfo> tensors;
  std::uint64_t covered = 0;
  for (Entry& entry : entries) {
    const std::string& name = entry.tensor.name;
    if (entry.begin < covered) {
      throw Error(fmt::format("tensor {} overlaps tensor {}", quote_name(name),
                              quote_name(tensors.back().name)));
    }
    if (entry.begin > covered) {
      throw Error(fmt::format("the {} bytes before tensor {} belong to no tensor",
                              entry.begin - covered, quote_name(name)));
    }
    if (entry.end > data_bytes) {
      throw Error(fmt::format("it is truncated: tensor {} ends at byte {} of data that has {}",
                              quote_name(name), entry.end, data_bytes));
    }
    covered = entry.end;
    tensors.push_back(std::move(entry.tensor));
  }
  if (covered < data_bytes) {
    throw Error(fmt::format("its last {} bytes belong to no tensor", data_bytes - covered));
  }
  return tensors;
}

void skip(ReadableFile& file, std::uint64_t bytes) {
  constexpr std::uint64_t kPieceBytes = 256 << 10;
  for (std::string piece; bytes > 0; bytes -= piece.size()) {
    piece.resize(std::min(bytes, kPieceBytes));
    file.read(piece);
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path, FileSystem& files) {
  try {
    file_ = files.open(path);
    const std::string header = read_header_text(*file_);
    tensors_ = in_order_of_data(decode_header(header),
                                file_->size() - sizeof(std::uint64_t) - header.size());
  } catch (const Error& error) {
    if (!file_) throw UsageError(error.what());  // it names the path already
    throw UsageError(fmt::format("cannot read {}: {}", path.string(), error.what()));
  }
}

void SafetensorsReader::read(std::size_t index, std::span<char> values) {
  require(index >= next_, "a tensor's index", index, "exceed those read before");
  require(values.size() == tensors_.at(index).bytes(), "the buffer's size", values.size(),
          "be the tensor's");
  for (; next_ < index; ++next_) skip(*file_, tensors_[next_].bytes());
  file_->read(values);
  ++next_;
}

}  // namespace limber
