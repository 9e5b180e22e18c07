#include "limber/base/internal/logger.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>

namespace limber {
namespace {

spdlog::level::level_enum to_spdlog(LogLevel level) {
  switch (level) {
    case LogLevel::kDebug:
      return spdlog::level::debug;
    case LogLevel::kInfo:
      return spdlog::level::info;
    case LogLevel::kWarning:
      return spdlog::level::warn;
    default:
      return spdlog::level::err;
  }
}

}  // namespace

Logger Logger::to_stderr(const std::string& source, LogLevel level) {
  // Not registered with spdlog, whose registry belongs to the trainer.
  const auto logger =
      std::make_shared<spdlog::logger>(source, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("%H:%M:%S.%e %n %l: %v");
  logger->set_level(spdlog::level::debug);
  return {[logger](LogLevel severity, std::string_view message) {
            logger->log(to_spdlog(severity), spdlog::string_view_t(message));
          },
          level};
}

void Logger::write(LogLevel level, fmt::string_view format, fmt::format_args args) const {
  if (level >= level_) sink_(level, fmt::vformat(format, args));
}

}  // namespace limber
