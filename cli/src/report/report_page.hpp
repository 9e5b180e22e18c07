#pragma once

#include <span>
#include <string>

#include "report_data.hpp"

namespace limber::cli {

std::string render_report(const ReportData& data);
/// For two runs or more.
std::string render_comparison(std::span<const ReportData> runs);

}  // namespace limber::cli
