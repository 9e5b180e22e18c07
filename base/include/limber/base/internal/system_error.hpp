#pragma once

#include <string>

#include "limber/base/error.hpp"

namespace limber {

/// What throw_system_error() throws.
class SystemError : public Error {
 public:
  SystemError(const std::string& message, int code) : Error(message), code_(code) {}

  [[nodiscard]] int code() const { return code_; }

 private:
  int code_;
};

/// The disk or the quota is full.
bool is_out_of_space(const Error& error);

/// The storage gave no answer, so nothing is known about the file. That a file is missing, or is of
/// the wrong kind, is an answer.
bool is_storage_failure(const Error& error);

}  // namespace limber
