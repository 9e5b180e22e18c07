#pragma once

#include <cstdint>

#include "common/step_layout.hpp"

namespace limber {

/// How one replica spent one optimizer step, in seconds.
struct ReplicaTime {
  std::int64_t loader_id = 0;
  std::int64_t step = 0;
  Share share;
  std::int32_t rank = 0;
  float compute = 0;  ///< Its micro-batches and their data, less its waits for other ranks.
  float sync = 0;     ///< In the reduction.
  float update = 0;   ///< After the reduction, less its waits for other ranks.
};

}  // namespace limber
