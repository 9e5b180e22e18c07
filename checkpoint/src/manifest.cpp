#include "limber/checkpoint/internal/manifest.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

namespace limber {
namespace {

using nlohmann::json;

std::string checksum_line(std::string_view body) {
  return fmt::format("{{\"xxh3\": \"{:016x}\",\n", XXH3_64bits(body.data(), body.size()));
}

template <class Integer>
Integer parse_hex(std::string_view digits) {
  Integer value = 0;
  const char* const begin = digits.data();
  const char* const end = begin + digits.size();
  if (digits.size() != 2 * sizeof value || std::from_chars(begin, end, value, 16).ptr != end) {
    throw Error("the manifest has a malformed hexadecimal number");
  }
  return value;
}

// JSON strings must be UTF-8, and names need not be.
std::string percent_encode(std::string_view name) {
  std::string encoded;
  for (const unsigned char byte : name) {
    if (byte < ' ' || byte > '~' || byte == '%') {
      encoded += fmt::format("%{:02X}", byte);
    } else {
      encoded += static_cast<char>(byte);
    }
  }
  return encoded;
}

std::string percent_decode(std::string_view encoded) {
  std::string name;
  for (std::size_t at = 0; at < encoded.size(); ++at) {
    if (encoded[at] == '%') {
      name += static_cast<char>(parse_hex<unsigned char>(encoded.substr(at + 1, 2)));
      at += 2;
    } else {
      name += encoded[at];
    }
  }
  return name;
}

template <class Integer>
Integer count_at(const json& object, const char* key) {
  const json& value = object.at(key);
  if (!value.is_number_unsigned() ||
      value.get<std::uint64_t>() > std::uint64_t{std::numeric_limits<Integer>::max()}) {
    throw Error(fmt::format("the manifest's \"{}\" is out of range", key));
  }
  return value.get<Integer>();
}

const json::array_t& array_at(const json& object, const char* key) {
  return object.at(key).get_ref<const json::array_t&>();
}

Manifest::Shard decode_shard(const json& object) {
  Manifest::Shard shard{.file = object.at("file").get<std::string>(),
                        .offset = count_at<std::uint64_t>(object, "offset"),
                        .size = count_at<std::uint64_t>(object, "size"),
                        .checksum = parse_hex<std::uint64_t>(object.at("xxh3").get<std::string>())};
  if (shard.file.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") !=
      std::string::npos) {
    throw Error("the manifest names a file that is not in its folder");
  }
  return shard;
}

Manifest decode_fields(const json& root) {
  const auto format = count_at<std::uint64_t>(root, "format");
  if (format > kCheckpointFormat) {
    throw NewerFormat(
        fmt::format("it has format version {}, but this Limber reads up to version {}", format,
                    kCheckpointFormat));
  }
  Manifest manifest{.step = count_at<std::int64_t>(root, "step"),
                    .epoch = count_at<int>(root, "epoch")};
  if (root.contains("last_finite_step")) {
    manifest.last_finite_step = count_at<std::int64_t>(root, "last_finite_step");
  }
  std::set<std::string> names;
  for (const json& object : array_at(root, "states")) {
    Manifest::State& state = manifest.states.emplace_back();
    state.name = percent_decode(object.at("name").get<std::string>());
    if (!names.insert(state.name).second) throw Error("the manifest lists a state twice");
    for (const json& shard : array_at(object, "shards"))
      state.shards.push_back(decode_shard(shard));
  }
  return manifest;
}

}  // namespace

std::string seal_manifest(std::string_view body) {
  return checksum_line(body).append(body);
}

std::string encode_manifest(const Manifest& manifest) {
  json root;
  root["format"] = kCheckpointFormat;
  root["step"] = manifest.step;
  root["epoch"] = manifest.epoch;
  if (manifest.last_finite_step > 0) root["last_finite_step"] = manifest.last_finite_step;
  json& states = root["states"] = json::array();
  for (const Manifest::State& state : manifest.states) {
    json& object = states.emplace_back();
    object["name"] = percent_encode(state.name);
    json& shards = object["shards"] = json::array();
    for (const Manifest::Shard& shard : state.shards) {
      json& entry = shards.emplace_back();
      entry["file"] = shard.file;
      entry["offset"] = shard.offset;
      entry["size"] = shard.size;
      entry["xxh3"] = fmt::format("{:016x}", shard.checksum);
    }
  }
  return seal_manifest(root.dump(1).substr(std::string_view("{\n").size()) + '\n');
}

Manifest decode_manifest(std::string_view text) {
  // The checksum comes first, so that a flipped bit in the version is damage, not a newer format.
  const std::size_t newline = text.find('\n');
  if (newline == std::string_view::npos ||
      text.substr(0, newline + 1) != checksum_line(text.substr(newline + 1))) {
    throw Error("the manifest does not match its checksum");
  }
  try {
    return decode_fields(json::parse(text));
  } catch (const json::exception& error) {
    throw Error(fmt::format("the manifest is malformed: {}", error.what()));
  }
}

}  // namespace limber
