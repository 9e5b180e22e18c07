#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "report_data.hpp"

// The curves of one job, or of several in each chart. One switch shows them by step or by time.
namespace limber::cli {

using Runs = std::span<const ReportData>;

/// Of the trainer's scalars, the losses first.
std::vector<std::string> scalar_names(Runs runs);
/// Of the steps that have lasted.
std::optional<double> latest_scalar(const ReportData& run, const std::string& name);
/// Four digits, or words if it is not finite.
std::string scalar_text(double value);

/// The colour of the run at `index`, and then its name.
std::string legend_entry(Runs runs, std::size_t index);

/// The switch, the trainer's curves, and then Limber's own.
std::string render_curves(Runs runs);

}  // namespace limber::cli
