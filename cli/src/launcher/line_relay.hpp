#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "output_stream.hpp"

namespace limber::cli {

/// Cuts one stream of one rank into lines, and marks them.
class LineRelay {
 public:
  /// A longer line is passed on in pieces, and broken only if another line comes between them.
  static constexpr std::size_t kMaxLine = std::size_t{1} << 20;

  struct Options {
    std::string mark;
    bool progress = false;  ///< A carriage return ends a progress line, which gets no mark.
  };

  LineRelay(OutputStream& output, Options options);

  void set_options(Options options) { options_ = std::move(options); }
  void feed(std::string_view bytes);
  /// Passes on a last line that has no newline.
  void finish();

  [[nodiscard]] const OutputStream& output() const { return *output_; }

 private:
  void pass_pending();

  OutputStream* output_;
  Options options_;
  std::uint64_t source_;
  std::string pending_;
};

}  // namespace limber::cli
