#pragma once

#include "limber/fit/model.hpp"
#include "limber/metrics/profile.hpp"

namespace limber {

struct FitOptions {};

struct FitResult {
  ThroughputModel model;
};

/// Fits a model to timed steps. Throws an Error with the reason if no row can be used.
FitResult fit_model(const ProfileTable& table, const FitOptions& options = {});

}  // namespace limber
