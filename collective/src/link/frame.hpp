#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "limber/collective/internal/group_options.hpp"
#include "limber/collective/internal/operation_id.hpp"

namespace limber {

inline constexpr std::size_t kMaxPayloadBytes = std::size_t{8} << 20;
inline constexpr std::size_t kMaxTagBytes = 4096;

/// One message of the control plane.
struct Frame {
  enum class Kind : std::uint8_t {
    kHello,
    kRoster,
    kHeartbeat,
    kContribution,  ///< A subtree's combined payload, on its way to rank 0.
    kResult,
    kWaiting,  ///< A rank has waited for a while; the payload counts the operations it entered.
    kOverdue,  ///< A rank has waited too long.
    kFailure,  ///< The tag is the message, and the sequence its GroupFailure::Kind.
  };

  Kind kind = Kind::kHeartbeat;
  int rank = 0;
  OperationId id;
  std::string tag;
  std::string payload;
};

std::string encode(const Frame& frame);

Frame to_frame(const GroupFailure& failure);
GroupFailure to_failure(const Frame& frame);

/// Cuts a byte stream into frames.
class FrameParser {
 public:
  void feed(std::string_view bytes);

  /// The next whole frame. Throws an Error as soon as a header is malformed or past the limits.
  std::optional<Frame> next();

 private:
  std::string buffer_;
  std::size_t consumed_ = 0;
};

}  // namespace limber
