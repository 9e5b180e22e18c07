#include "report_page.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "curves.hpp"
#include "html.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "report_chart.hpp"

namespace limber::cli {
namespace {

using Cause = Timeline::Cause;
using Kind = TimeShare::Kind;

constexpr std::size_t kMaxTimedRows = 12;

std::string summary(const ReportData& data) {
  const Timeline& timeline = data.timeline;
  if (timeline.launches.empty() && data.state.empty()) return "No job has run here yet.";
  std::string text = fmt::format("{} at step {}", data.state, data.step);
  text[0] = static_cast<char>(std::toupper(text[0]));
  if (timeline.launches.empty()) return text + ".";
  const LaunchHistory& last = timeline.launches.back().history;
  text += fmt::format(", on {} and {}, after {}", count_text(last.replicas, "replica"),
                      count_text(last.nodes, "node"), duration_text(timeline.total_seconds()));
  for (const auto& [cause, noun] :
       {std::pair{Cause::kResize, "live resize"}, {Cause::kRerun, "rerun"}}) {
    if (timeline.count(cause) > 0) text += ", " + count_text(timeline.count(cause), noun);
  }
  text += fmt::format(" and {}.", count_text(timeline.count(Cause::kRestart), "restart"));
  if (timeline.undone_steps > 0) {
    text += fmt::format(" At least {} had to be taken again.",
                        count_text(timeline.undone_steps, "step"));
  }
  if (data.record && data.record->finish_reason) {
    text += " Reason for finishing: " + *data.record->finish_reason;
  }
  return text;
}

std::string time_table(const ReportData& data) {
  const double total = data.timeline.total_seconds();
  if (!(total > 0)) return muted("Not measured yet.");
  std::string rows;
  double lost = 0;
  for (const TimeShare& share : data.time) {
    if (share.kind == Kind::kRestart) lost += share.seconds;
    if (share.seconds == 0) continue;
    const char* const colour = share.kind == Kind::kStep           ? "blue"
                               : share.kind == Kind::kBetweenSteps ? "grey"
                                                                   : "orange";
    rows += fmt::format(
        "<tr><td class=label>{0}</td><td>{1}</td><td>{2:.1f}%</td><td class=bar>"
        "<div style=\"width: {2:.1f}%; background: var(--{3})\"></div></td></tr>\n",
        share.label, duration_text(share.seconds), share.percent, colour);
  }
  std::string text = "As rank 0 saw it.";
  if (lost > 0) text += fmt::format(" Lost to restarts in all: {}.", duration_text(lost));
  return fmt::format(
      "<table>{}<tr class=total><td class=label>in "
      "all</td><td>{}</td><td></td><td></td></tr></table>{}",
      rows, duration_text(total), muted(text));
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
      "<th>timed "
      "steps</th><th>measured</th><th>predicted</th><th>error</th></tr>\n{}</table></div>{}",
      rows,
      muted(fmt::format(
          "The model is fitted to these timings{}.",
          all > timed.size() ? fmt::format(" and {} briefer ones", all - timed.size()) : "")));
}

std::string speed_up(const ReportData& data) {
  if (!data.scaling) return muted("No step has been timed yet.");
  const std::vector<AllocationPlan>& plans = data.scaling->allocations;
  const AllocationPlan& paying = plans.at(data.scaling->last_paying);
  Chart chart{.x_label = "replicas",
              .x_max = static_cast<double>(plans.back().allocation.num_replicas),
              .whole_x = true,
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
  text +=
      muted(fmt::format("The job has been timed on at most {}. The dashed line is perfect scaling.",
                        count_text(data.fit->model.measured().max_replicas, "replica")));
  if (!data.fit->gaps.empty()) {
    text += "<p class=muted>The model had to assume:</p><ul class=muted>\n";
    for (const DataGap& gap : data.fit->gaps) text += "<li>" + escape_html(gap.unknown) + "</li>\n";
    text += "</ul>\n";
  }
  return fmt::format("<div class=charts>{}<div>{}</div></div>",
                     render_figure("Goodput", "over that of one replica", render_chart(chart)),
                     text);
}

}  // namespace

std::string render_report(const ReportData& data) {
  std::string page = muted(summary(data)) + render_curves({&data, 1});
  page += fmt::format("<p id=\"bottleneck\">{}</p>\n", escape_html(describe_bottleneck(data)));
  page += "<div class=columns>\n";
  page += section("time", "Where the time went", time_table(data));
  page += section("step-times", "Measured against predicted step times", step_time_table(data));
  page += "</div>\n" + section("speed-up", "Predicted speed-up", speed_up(data));
  std::string notes;
  for (const std::string& note : data.notes) notes += muted(note);
  if (!notes.empty()) page += section("notes", "Notes", notes);
  return html_page(data.name, page);
}

}  // namespace limber::cli
