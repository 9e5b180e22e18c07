#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "limber/base/internal/time.hpp"

namespace limber::cli {

/// A stream that many sources share without mixing their lines. A thread of its own does the
/// writing, so no call blocks. If writing fails, the rest is discarded.
class OutputStream {
 public:
  static constexpr std::size_t kCapacity = std::size_t{4} << 20;

  explicit OutputStream(int descriptor);
  OutputStream(const OutputStream&) = delete;
  OutputStream& operator=(const OutputStream&) = delete;
  /// Gives up what has not been written.
  ~OutputStream();

  /// An identity for write(), never 0.
  std::uint64_t add_source() { return ++sources_; }

  /// Writes a line, or a piece that only `source` may continue. `mark` begins each line. At twice
  /// the capacity, the oldest lines are dropped.
  void write(std::uint64_t source, std::string_view mark, std::string_view text);

  /// Shows text that ends in a carriage return, until the next line erases it.
  void show_progress(std::string_view text);
  /// Moves past the progress line, if one is showing.
  void keep_progress();

  /// For how long the waiting text has been above the capacity, if it is.
  [[nodiscard]] std::optional<Seconds> full_for() const;
  [[nodiscard]] bool empty() const;
  /// For how long the reader has taken nothing of what is waiting.
  [[nodiscard]] Seconds stalled_for() const;
  /// Bytes dropped, or lost to a failed write other than the reader's leaving.
  [[nodiscard]] std::uint64_t lost_bytes() const;

 private:
  class Queue;

  std::shared_ptr<Queue> queue_;
  std::uint64_t sources_ = 0;
  std::uint64_t open_line_source_ = 0;
  bool progress_showing_ = false;
};

/// The launcher's own standard streams.
class Console {
 public:
  Console();

  /// The same stream as err() when both lead to one place, so that their lines cannot interleave.
  OutputStream& out() { return separate_out_ ? *separate_out_ : err_; }
  OutputStream& err() { return err_; }
  [[nodiscard]] bool terminal() const { return terminal_; }

 private:
  OutputStream err_;
  std::unique_ptr<OutputStream> separate_out_;
  bool terminal_;
};

}  // namespace limber::cli
