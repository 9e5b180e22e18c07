// Feeds the frame parser and the handshake. An input is a piece length, then a byte stream.

#include <cstdlib>

#include "link/frame.hpp"
#include "link/handshake.hpp"

namespace {

using namespace limber;
using Role = Handshake::Role;

void check(bool holds) {
  if (!holds) std::abort();
}

struct Parsed {
  std::string encoded_again;
  bool refused = false;

  bool operator==(const Parsed&) const = default;
};

Parsed parse(std::string_view stream, std::size_t piece) {
  Parsed parsed;
  FrameParser parser;
  try {
    for (std::size_t at = 0; at < stream.size(); at += piece) {
      parser.feed(stream.substr(at, piece));
      while (const auto frame = parser.next()) {
        check(frame->kind <= Frame::Kind::kFailure && frame->rank >= 0);
        check(static_cast<std::size_t>(frame->id.lane) < kLaneCount);
        check(frame->tag.size() <= kMaxTagBytes && frame->payload.size() <= kMaxPayloadBytes);
        parsed.encoded_again += encode(*frame);
      }
    }
  } catch (const Error&) {
    parsed.refused = true;
  }
  return parsed;
}

void fuzz_parser(std::string_view stream, std::size_t piece) {
  const Parsed parsed = parse(stream, piece);
  check(stream.starts_with(parsed.encoded_again));
  check(parsed == parse(stream, stream.size()));

  const std::string valid =
      encode({.tag = std::string(stream.substr(0, piece)), .payload = std::string(stream)});
  check(parse(valid + valid, piece) == Parsed{valid + valid});
}

// The stream is XORed onto an honest exchange, which must succeed exactly if nothing changed.
void fuzz_handshake(std::string_view noise) {
  bool changed = false;
  const auto wire = [&](std::string message, const Handshake& receiver) {
    check(message.size() == receiver.expected_bytes());
    for (std::size_t at = 0; at < message.size() && !noise.empty(); ++at) {
      changed = changed || noise.front() != 0;
      message[at] = static_cast<char>(message[at] ^ noise.front());
      noise.remove_prefix(1);
    }
    return message;
  };
  Handshake listener(Role::kListener, "secret");
  Handshake caller(Role::kCaller, "secret");
  try {
    const std::string answer = caller.advance(wire(listener.opening(), caller));
    const std::string proof = listener.advance(wire(answer, listener));
    check(!changed && listener.expected_bytes() == 0);
    caller.advance(wire(proof, caller));
    check(!changed && caller.expected_bytes() == 0);
  } catch (const Error&) {
    check(changed && caller.expected_bytes() > 0);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string_view stream(reinterpret_cast<const char*>(data) + 1, size - 1);
  fuzz_parser(stream, std::size_t{data[0]} + 1);
  fuzz_handshake(stream);
  return 0;
}
