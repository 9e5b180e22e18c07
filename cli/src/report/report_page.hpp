#pragma once

#include <string>

#include "report_data.hpp"

namespace limber::cli {

/// One HTML page, with no script and no outside resource.
std::string render_report(const ReportData& data);

}  // namespace limber::cli
