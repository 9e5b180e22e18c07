#pragma once

#include <string>
#include <string_view>

#include "layout.hpp"

namespace limber::checkpoint {

/// The sign of life that a lease's holder keeps rewriting in its generation's folder.
class LeasePulse {
 public:
  /// The last beat of a holder that ends in good order.
  static constexpr std::string_view kReleased = "released";

  static void write(const Path& folder, std::string_view beat);
  /// A missing or damaged pulse is a silent one, since it must not block relaunches.
  static LeasePulse read(const Path& folder);

  [[nodiscard]] bool released() const { return text_.starts_with(kReleased); }
  [[nodiscard]] bool beats_after(const LeasePulse& earlier) const;
  /// Such as "process 7 on node3".
  [[nodiscard]] std::string holder() const;
  [[nodiscard]] bool from_another_host() const;

 private:
  std::string text_;  // the beat, then the holder, a line each
};

}  // namespace limber::checkpoint
