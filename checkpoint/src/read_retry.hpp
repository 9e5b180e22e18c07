#pragma once

#include <chrono>
#include <thread>

#include "limber/base/internal/system_error.hpp"

namespace limber::checkpoint {

/// Calls `read` again, for most of a second, while the storage fails.
template <class Read>
auto retry_read(const Read& read) {
  using std::chrono::milliseconds;
  for (milliseconds pause(2); pause < milliseconds(1000); pause *= 4) {
    try {
      return read();
    } catch (const Error& error) {
      if (!is_storage_failure(error)) throw;
    }
    std::this_thread::sleep_for(pause);
  }
  return read();
}

}  // namespace limber::checkpoint
