#pragma once

#include <fmt/format.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace limber {

enum class LogLevel { kDebug, kInfo, kWarning, kError, kOff };

/// Writes diagnostics. Cheap to copy, and safe to call from any thread.
class Logger {
 public:
  using Sink = std::function<void(LogLevel, std::string_view)>;

  /// Discards everything.
  Logger() = default;
  Logger(Sink sink, LogLevel level) : sink_(std::move(sink)), level_(level) {}

  /// Writes timestamped lines to standard error, marked with `source`.
  static Logger to_stderr(const std::string& source, LogLevel level = LogLevel::kInfo);

  template <class... Args>
  void debug(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kDebug, format, fmt::make_format_args(args...));
  }
  template <class... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kInfo, format, fmt::make_format_args(args...));
  }
  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kWarning, format, fmt::make_format_args(args...));
  }
  template <class... Args>
  void error(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::kError, format, fmt::make_format_args(args...));
  }

 private:
  void write(LogLevel level, fmt::string_view format, fmt::format_args args) const;

  Sink sink_;
  LogLevel level_ = LogLevel::kOff;
};

}  // namespace limber
