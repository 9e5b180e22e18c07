#pragma once

#include <string>
#include <vector>

#include "limber/fit/fit.hpp"

namespace limber::cli {

/// The page of `limber fit --report`: the profile's timings against the model and its intervals.
std::string render_fit(const std::string& title, const ProfileTable& profile, const FitResult& fit,
                       const std::vector<std::string>& notes);

}  // namespace limber::cli
