#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"

namespace limber {

struct OutputLimits {
  std::size_t max_bytes = std::size_t{64} << 20;  ///< Held by what waits to be written.
  Seconds patience{5};                            ///< For one write, and for all at the end.
};

/// Writes on a thread of its own what can be lost: when the disk fails, blocks or falls behind,
/// output is dropped with a warning. The thread starts with the first task.
class OutputQueue {
 public:
  explicit OutputQueue(Logger log, OutputLimits limits = {});
  OutputQueue(const OutputQueue&) = delete;
  OutputQueue& operator=(const OutputQueue&) = delete;
  /// Waits for the tasks, but leaves a blocked thread behind.
  ~OutputQueue();

  /// Never waits for the disk. `write` must own all that it uses, which takes about `bytes`. It may
  /// return a line for the log. `what` names the output in warnings.
  void submit(std::string what, std::size_t bytes, std::function<std::string()> write);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
  std::thread thread_;
};

}  // namespace limber
