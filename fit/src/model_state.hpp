#pragma once

#include "limber/fit/model.hpp"

namespace limber {

struct ThroughputModel::State {
  PolluxParameters pollux;
  double log_deviation = 0;
};

}  // namespace limber
