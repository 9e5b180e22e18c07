#include "frame.hpp"

#include <fmt/format.h>

#include <bit>

#include "limber/collective/group.hpp"

namespace limber {
namespace {

static_assert(std::endian::native == std::endian::little, "frames and payloads are little-endian");

struct Header {
  std::uint16_t kind;
  std::uint16_t lane;
  std::int32_t rank;
  std::uint64_t sequence;
  std::uint32_t tag_bytes;
  std::uint32_t payload_bytes;
};
static_assert(sizeof(Header) == 24);

}  // namespace

std::string encode(const Frame& frame) {
  const std::string_view tag = std::string_view(frame.tag).substr(0, kMaxTagBytes);
  std::string bytes = detail::to_bytes(Header{
      .kind = static_cast<std::uint16_t>(frame.kind),
      .lane = static_cast<std::uint16_t>(frame.id.lane),
      .rank = frame.rank,
      .sequence = frame.id.sequence,
      .tag_bytes = static_cast<std::uint32_t>(tag.size()),
      .payload_bytes = static_cast<std::uint32_t>(frame.payload.size()),
  });
  bytes.append(tag).append(frame.payload);
  return bytes;
}

Frame to_frame(const GroupFailure& failure) {
  return {.kind = Frame::Kind::kFailure,
          .id = {.sequence = static_cast<std::uint64_t>(failure.kind())},
          .tag = failure.what()};
}

GroupFailure to_failure(const Frame& frame) {
  return {static_cast<GroupFailure::Kind>(frame.id.sequence), frame.tag};
}

void FrameParser::feed(std::string_view bytes) {
  buffer_.erase(0, std::exchange(consumed_, 0));
  buffer_.append(bytes);
}

std::optional<Frame> FrameParser::next() {
  const std::string_view rest = std::string_view(buffer_).substr(consumed_);
  if (rest.size() < sizeof(Header)) return std::nullopt;
  const auto header = detail::from_bytes<Header>(rest);
  if (header.kind > static_cast<std::uint16_t>(Frame::Kind::kFailure) ||
      header.lane >= kLaneCount || header.rank < 0) {
    throw Error("it sent a malformed frame");
  }
  if (header.tag_bytes > kMaxTagBytes || header.payload_bytes > kMaxPayloadBytes) {
    throw Error(fmt::format("it sent a frame past the limits of {} tag and {} payload bytes",
                            kMaxTagBytes, kMaxPayloadBytes));
  }
  const std::size_t length = sizeof(Header) + header.tag_bytes + header.payload_bytes;
  if (rest.size() < length) return std::nullopt;
  consumed_ += length;
  return Frame{
      .kind = static_cast<Frame::Kind>(header.kind),
      .rank = header.rank,
      .id = {static_cast<Lane>(header.lane), header.sequence},
      .tag = std::string(rest.substr(sizeof(Header), header.tag_bytes)),
      .payload = std::string(rest.substr(sizeof(Header) + header.tag_bytes, header.payload_bytes)),
  };
}

}  // namespace limber
