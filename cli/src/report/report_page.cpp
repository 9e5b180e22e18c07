#include "report_page.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <set>

#include "limber/base/error.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "report_chart.hpp"

namespace limber::cli {
namespace {

constexpr std::size_t kMaxTimedRows = 12;
constexpr std::size_t kMaxScalarCharts = 24;

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2430; --muted: #5b6675; --rule: #e1e5eb;
  --panel: #f2f5f9; --blue: #2465c2; --grey: #8794a5; --orange: #c8570b; }
@media (prefers-color-scheme: dark) { :root { --page: #14181e; --ink: #e6eaf0; --muted: #9aa6b6;
  --rule: #2c343f; --panel: #1e252e; --blue: #6ba4f5; --grey: #6f7c8d; --orange: #f09a55; } }
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1140px; margin: 0 auto; padding: 16px 24px; overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; }
h2 { font-size: 16px; margin: 20px 0 8px; }
p, ul { margin: 6px 0; }
.muted { color: var(--muted); }
#bottleneck { background: var(--panel); padding: 10px 14px; border-radius: 6px; font-size: 15px; }
.columns, .charts { display: grid; gap: 4px 32px; }
.columns { grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(300px, 100%), 1fr)); }
@media (min-width: 700px) { .beside { grid-column: 2 / -1; } }
figure { margin: 0; max-width: 440px; }
figcaption { font-weight: 600; }
svg text { font-size: 11px; fill: var(--muted); }
svg path { fill: none; }
.grid { stroke: var(--rule); }
.line { stroke: var(--blue); stroke-width: 1.8; stroke-linecap: round; stroke-linejoin: round; }
.lone { stroke-width: 6; }
.ideal { stroke: var(--grey); stroke-width: 1; stroke-dasharray: 3 4; }
.restart { stroke: var(--orange); stroke-width: 1.5; stroke-dasharray: 4 3; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 0 2px 10px; text-align: right; white-space: nowrap; }
th { color: var(--muted); font-weight: 400; }
tr { border-bottom: 1px solid var(--rule); }
td.label { text-align: left; padding-left: 0; white-space: normal; overflow-wrap: normal; }
td.bar { width: 30%; }
td.bar div { height: 10px; min-width: 1px; border-radius: 2px; }
</style>
)";

std::string muted(const std::string& text) {
  return fmt::format("<p class=muted>{}</p>\n", escape_html(text));
}

std::string section(std::string_view id, std::string_view title, const std::string& body) {
  return fmt::format("<section id=\"{}\"><h2>{}</h2>\n{}</section>\n", id, title, body);
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string state_of(const LaunchHistory& launch) {
  const auto code = launch.points.empty() ? std::nullopt : launch.points.back().exit_code;
  if (!code) return "Running, or killed,";
  if (code == exit_code::kFinished) return "Finished";
  if (code == exit_code::kStopped) return "Stopped";
  return fmt::format("Ended with exit code {}", *code);
}

std::string summary(const ReportData& data) {
  if (data.launches.empty()) {
    return data.record ? fmt::format("Saved at step {}.", data.record->step)
                       : "No job has run here yet.";
  }
  const LaunchHistory& last = data.launches.back();
  const auto resizes = std::ranges::count(data.launches, true, &LaunchHistory::live);
  std::string text = fmt::format(
      "{} at step {}, on {} and {}, after {}{} and {}.", state_of(last),
      last.points.empty() ? last.step : last.points.back().step, counted(last.replicas, "replica"),
      counted(last.nodes, "node"), duration_text(data.total_seconds),
      resizes > 0 ? ", " + counted(resizes, "live resize") : "",
      counted(std::max<std::ptrdiff_t>(std::ssize(data.launches) - 1 - resizes, 0), "restart"));
  if (data.record && data.record->finish_reason) {
    text += " Reason for finishing: " + *data.record->finish_reason;
  }
  return text;
}

// The launches stand side by side, since a day in a queue would squeeze the curves to nothing.
Chart curve(const ReportData& data, const std::string& title,
            const std::function<std::optional<double>(const Point&)>& value_in) {
  double total = 0;
  for (const LaunchHistory& launch : data.launches) total += end_of(launch) - launch.time;
  const auto [unit, unit_name] = total < 300     ? std::pair(1.0, "seconds")
                                 : total < 18000 ? std::pair(60.0, "minutes")
                                                 : std::pair(3600.0, "hours");
  Chart chart{
      .title = title, .x_label = fmt::format("{} running", unit_name), .x_max = total / unit};
  double before = 0;
  double last_heard = 0;
  for (const LaunchHistory& launch : data.launches) {
    chart.launches.push_back(
        {before / unit, counted(launch.replicas, "replica"),
         fmt::format("{} after step {} on {}, {} later", launch.live ? "Live resize" : "Restart",
                     launch.step, counted(launch.replicas, "replica"),
                     duration_text(std::max(0.0, launch.time - last_heard)))});
    Chart::Line& line = chart.lines.emplace_back();
    for (const Point& point : launch.points) {
      if (const auto value = value_in(point)) {
        line.dots.push_back({(before + (point.time - launch.time)) / unit, *value});
      }
    }
    before += end_of(launch) - launch.time;
    last_heard = end_of(launch);
  }
  return chart;
}

std::string own_curves(const ReportData& data) {
  std::string charts;
  for (const auto& entry : {std::pair{"batch_size", "Batch size"},
                            {"noise_scale", "Gradient noise scale, in samples"},
                            {"goodput", "Goodput, in useful samples a second"}}) {
    Chart chart = curve(data, entry.second, [&](const Point& point) {
      const auto found = point.values.find(entry.first);
      return found == point.values.end() ? std::nullopt : std::optional(found->second);
    });
    chart.logarithmic = entry.first == std::string_view("noise_scale");  // it grows a thousandfold
    charts += render_chart(chart);
  }
  return fmt::format("<div class=charts>{}</div>{}", charts,
                     data.launches.size() > 1
                         ? muted("Dashed lines mark restarts; the waits for them are cut out.")
                         : "");
}

std::string trainer_curves(const ReportData& data) {
  std::set<std::string> names;
  for (const LaunchHistory& launch : data.launches) {
    for (const Point& point : launch.points) {
      for (const auto& [name, scalar] : point.scalars) names.insert(name);
    }
  }
  if (names.empty()) return "";
  std::string more;
  if (names.size() > kMaxScalarCharts) {
    more = muted(fmt::format("TensorBoard shows {} more.", names.size() - kMaxScalarCharts));
    names.erase(std::next(names.begin(), kMaxScalarCharts), names.end());
  }
  std::string charts;
  for (const std::string& name : names) {
    charts += render_chart(curve(data, name, [&](const Point& point) {
      const auto found = point.scalars.find(name);
      return found == point.scalars.end() ? std::nullopt : std::optional(found->second.value);
    }));
  }
  return section("scalars", "The trainer's scalars",
                 fmt::format("<div class=charts>{}</div>{}", charts, more));
}

std::string time_table(const ReportData& data) {
  if (!(data.total_seconds > 0)) return muted("Not measured yet.");
  std::string rows;
  double lost = 0;
  for (const TimeShare& share : data.time) {
    if (share.kind == TimeShare::Kind::kRestart) lost += share.seconds;
    if (share.seconds == 0) continue;
    const char* const colour = share.kind == TimeShare::Kind::kStep      ? "blue"
                               : share.kind == TimeShare::Kind::kRestart ? "orange"
                                                                         : "grey";
    rows += fmt::format(
        "<tr><td class=label>{0}</td><td>{1}</td><td>{2:.1f}%</td><td class=bar>"
        "<div style=\"width: {2:.1f}%; background: var(--{3})\"></div></td></tr>\n",
        share.label, duration_text(share.seconds), 100 * share.seconds / data.total_seconds,
        colour);
  }
  return fmt::format(
      "<table>{}</table>{}", rows,
      muted(fmt::format("As rank 0 saw it. Lost to restarts in all: {}.", duration_text(lost))));
}

std::string step_time_table(const ReportData& data) {
  if (!data.fit) return muted("No step has been timed yet.");
  std::vector<std::pair<ProfileKey, ProfileRow>> timed;
  for (const auto& [key, row] : data.record->profile) {
    const bool possible =
        key.local_bsz >= 1 && key.num_nodes >= 1 && key.num_replicas >= key.num_nodes;
    if (possible && row.optim_count > 0 && row.optim_step_time > 0) timed.emplace_back(key, row);
  }
  const std::size_t all = timed.size();
  std::ranges::sort(timed, std::greater(),
                    [](const auto& entry) { return entry.second.optim_step_time; });
  timed.resize(std::min(all, kMaxTimedRows));
  std::ranges::sort(timed, {}, [](const auto& entry) { return entry.first; });

  std::string rows;
  for (const auto& [key, row] : timed) {
    const double measured = row.optim_step_time / static_cast<double>(row.optim_count);
    const double predicted =
        data.fit->model.optim_step_time({key.num_nodes, key.num_replicas}, key.local_bsz);
    rows += fmt::format(
        "<tr><td>{}</td><td>{}</td><td>{}</td><td>{}</td>"
        "<td>{}</td><td>{}</td><td>{:+.1f}%</td></tr>\n",
        key.num_nodes, key.num_replicas, key.local_bsz, row.optim_count, duration_text(measured),
        duration_text(predicted), 100 * (predicted / measured - 1));
  }
  return fmt::format(
      "<div class=scrolls><table><tr><th>nodes</th><th>replicas</th><th>local batch</th>"
      "<th>steps</th><th>measured</th><th>predicted</th><th>error</th></tr>\n{}</table></div>{}",
      rows,
      muted(fmt::format(
          "The model is fitted to these timings{}.",
          all > timed.size() ? fmt::format(" and {} briefer ones", all - timed.size()) : "")));
}

std::string speed_up(const ReportData& data) {
  if (!data.scaling) return muted("No step has been timed yet.");
  const std::vector<AllocationPlan>& plans = data.scaling->allocations;
  const AllocationPlan& paying = plans.at(data.scaling->last_paying);
  Chart chart{.title = "Goodput over that of one replica",
              .x_label = "replicas",
              .x_max = static_cast<double>(plans.back().allocation.num_replicas),
              .lines = {{.style = "ideal"}, {}}};
  for (const AllocationPlan& plan : plans) {
    const auto replicas = static_cast<double>(plan.allocation.num_replicas);
    chart.lines[0].dots.push_back({replicas, replicas});
    chart.lines[1].dots.push_back({replicas, plan.speedup});
  }
  const std::string verdict =
      paying.allocation.num_replicas == 1
          ? "does not pay"
          : fmt::format("pays {} {}, where the speed-up is {:.2f} at a batch of {}",
                        &paying == &plans.back() ? "at least up to" : "up to",
                        paying.allocation.num_replicas, paying.speedup, paying.plan.batch_size);
  std::string text = fmt::format("<p>For loader \"{}\", adding replicas {}.</p>\n",
                                 escape_html(data.scaled_loader), verdict);
  text += muted(fmt::format("The job has run on at most {}. The dashed line is perfect scaling.",
                            counted(data.fit->model.measured().max_replicas, "replica")));
  if (!data.fit->gaps.empty()) {
    text += "<p class=muted>The model had to assume:</p><ul class=muted>\n";
    for (const DataGap& gap : data.fit->gaps) text += "<li>" + escape_html(gap.unknown) + "</li>\n";
    text += "</ul>\n";
  }
  return fmt::format("<div class=charts>{}<div class=beside>{}</div></div>", render_chart(chart),
                     text);
}

}  // namespace

std::string render_report(const ReportData& data) {
  std::string page(kHead);
  page += fmt::format("<title>{0}: Limber report</title>\n<h1>{0}</h1>\n", escape_html(data.name));
  page += muted(summary(data));
  page += fmt::format("<p id=\"bottleneck\">{}</p>\n", escape_html(describe_bottleneck(data)));
  page += section("curves", "Over time", own_curves(data));
  page += "<div class=columns>\n";
  page += section("time", "Where the time went", time_table(data));
  page += section("step-times", "Measured against predicted step times", step_time_table(data));
  page += "</div>\n" + section("speed-up", "Predicted speed-up", speed_up(data));
  page += trainer_curves(data);
  std::string notes;
  for (const std::string& note : data.notes) notes += muted(note);
  if (!notes.empty()) page += section("notes", "Notes", notes);
  return page + "</html>\n";
}

}  // namespace limber::cli
