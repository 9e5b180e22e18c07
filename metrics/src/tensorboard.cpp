#include "limber/metrics/internal/tensorboard.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <boost/crc.hpp>
#include <charconv>

#include "limber/base/internal/file_system.hpp"

// These few fields do not earn a dependency on protobuf.

namespace limber {
namespace {

constexpr std::string_view kFilePrefix = "events.out.tfevents.";

enum WireType { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

template <class Unsigned>
std::string little_endian(Unsigned value) {
  std::string bytes;
  for (std::size_t i = 0; i < sizeof(value); ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, std::string_view bytes) {
  const std::string length = type == kLengthDelimited ? varint(bytes.size()) : "";
  return varint(number << 3 | type) + length + std::string(bytes);
}

std::string event(double time, std::int64_t step, int body_field, std::string_view body) {
  return field(1, kFixed64, little_endian(std::bit_cast<std::uint64_t>(time))) +
         field(2, kVarint, varint(step)) + field(body_field, kLengthDelimited, body);
}

std::string masked_crc(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc32c;
  crc32c.process_bytes(bytes.data(), bytes.size());
  return little_endian(std::rotr(static_cast<std::uint32_t>(crc32c.checksum()), 15) + 0xa282ead8U);
}

// Files are read in the order of their names, which must hold for two launches within a second
// and for a node whose clock is behind.
std::string name_that_sorts_last(const std::filesystem::path& folder, double time) {
  auto stamp = static_cast<std::int64_t>(time);
  for (const std::string& name : FileSystem::real().list(folder)) {
    if (!name.starts_with(kFilePrefix)) continue;
    std::uint32_t earlier = 0;
    std::from_chars(name.data() + kFilePrefix.size(), name.data() + name.size(), earlier);
    stamp = std::max(stamp, std::int64_t{earlier} + 1);
  }
  return fmt::format("{}{:010}.limber", kFilePrefix, stamp);
}

}  // namespace

std::string encode_scalar_event(double time, std::int64_t step, std::string_view tag,
                                double value) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const std::string entry =
      field(1, kLengthDelimited, tag) + field(2, kFixed32, little_endian(bits));
  return event(time, step, 5, field(1, kLengthDelimited, entry));
}

std::string frame_record(std::string_view payload) {
  const std::string length = little_endian<std::uint64_t>(payload.size());
  return length + masked_crc(length) + std::string(payload) + masked_crc(payload);
}

void EventFile::write(const Point& point) {
  if (!file_) {
    const std::string session_start = field(1, kVarint, varint(1));
    const std::int64_t first_new_step = resumed_after_ == 0 ? 0 : resumed_after_ + 1;
    file_.emplace(folder_ / name_that_sorts_last(folder_, time_),
                  frame_record(event(time_, 0, 3, "brain.Event:2")) +
                      frame_record(event(time_, first_new_step, 7, session_start)));
  }
  std::string records;
  for (const auto& [name, value] : point.values) {
    const std::string tag = std::string(kOwnTagPrefix) + name;
    records += frame_record(encode_scalar_event(point.time, point.step, tag, value));
  }
  for (const auto& [name, scalar] : point.scalars) {
    records += frame_record(encode_scalar_event(point.time, scalar.step, name, scalar.value));
  }
  file_->append(records);
}

}  // namespace limber
