#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "curves.hpp"
#include "html.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "report_page.hpp"

namespace limber::cli {
namespace {

using Cause = Timeline::Cause;

constexpr std::size_t kMaxScalarColumns = 3;

struct Column {
  std::string heading;
  std::function<std::string(const ReportData&)> text;
};

std::string table_of(Runs runs, const std::vector<Column>& columns) {
  std::string rows = "<tr><th></th>";
  for (const Column& column : columns) rows += "<th>" + escape_html(column.heading) + "</th>";
  for (std::size_t i = 0; i < runs.size(); ++i) {
    rows += "</tr>\n<tr><td class=run>" + legend_entry(runs, i) + "</td>";
    for (const Column& column : columns)
      rows += "<td>" + escape_html(column.text(runs[i])) + "</td>";
  }
  return fmt::format("<div class=scrolls><table class=runs>{}</tr></table></div>", rows);
}

Column count_column(const std::string& heading, Cause cause) {
  return {heading,
          [cause](const ReportData& run) { return std::to_string(run.timeline.count(cause)); }};
}

std::string results(Runs runs) {
  std::vector<std::string> names = scalar_names(runs);
  names.resize(std::min(names.size(), kMaxScalarColumns));
  std::vector<Column> columns;
  columns.reserve(names.size());
  for (const std::string& name : names) {
    columns.push_back({"latest " + name, [name](const ReportData& run) {
                         const std::optional<double> value = latest_scalar(run, name);
                         return value ? scalar_text(*value) : "";
                       }});
  }
  columns.insert(
      columns.end(),
      {{"state", [](const ReportData& run) { return run.state; }},
       {"step", [](const ReportData& run) { return std::to_string(run.step); }},
       {"time", [](const ReportData& run) { return duration_text(run.timeline.total_seconds()); }},
       {"replicas",
        [](const ReportData& run) {
          const auto& launches = run.timeline.launches;
          return launches.empty() ? "" : std::to_string(launches.back().history.replicas);
        }},
       count_column("restarts", Cause::kRestart),
       count_column("live resizes", Cause::kResize)});
  return table_of(runs, columns);
}

std::string time_shares(Runs runs) {
  std::vector<Column> columns;
  for (std::size_t i = 0; i < runs[0].time.size(); ++i) {
    if (std::ranges::all_of(runs, [i](const auto& run) { return run.time[i].seconds == 0; }))
      continue;
    columns.push_back({runs[0].time[i].label, [i](const ReportData& run) {
                         return fmt::format("{:.1f}%", run.time[i].percent);
                       }});
  }
  std::string html = table_of(runs, columns);
  for (const ReportData& run : runs) html += muted(run.name + ": " + describe_bottleneck(run));
  return html;
}

}  // namespace

std::string render_comparison(std::span<const ReportData> runs) {
  std::string body = render_curves(runs) + section("runs", "Results", results(runs)) +
                     section("time", "Where the time went", time_shares(runs));
  std::string notes;
  for (const ReportData& run : runs) {
    for (const std::string& note : run.notes) notes += muted(run.name + ": " + note);
  }
  if (!notes.empty()) body += section("notes", "Notes", notes);
  return html_page(fmt::format("{} runs compared", runs.size()), body);
}

}  // namespace limber::cli
