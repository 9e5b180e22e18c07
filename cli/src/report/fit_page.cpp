#include "fit_page.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "html.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "report_chart.hpp"

namespace limber::cli {
namespace {

constexpr std::size_t kMostAllocations = 12;
constexpr std::size_t kMostNodeSizes = 5;
constexpr int kCurvePoints = 48;

using StepTimes = std::map<ProfileKey, double>;

StepTimes optimizer_steps(const ProfileTable& profile) {
  StepTimes times;
  for (const auto& [key, row] : profile) {
    const bool possible =
        key.local_bsz >= 1 && key.num_nodes >= 1 && key.num_replicas >= key.num_nodes;
    if (possible && row.optim_count > 0 && row.optim_step_time > 0) {
      times[key] = row.optim_step_time / static_cast<double>(row.optim_count);
    }
  }
  return times;
}

// At most `limit` of them, evenly spread, with the first and the last.
template <class Value>
std::vector<Value> spread(const std::set<Value>& values, std::size_t limit) {
  const std::vector<Value> all(values.begin(), values.end());
  const std::size_t count = std::min(limit, all.size());
  std::vector<Value> kept;
  kept.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    kept.push_back(all[i * (all.size() - 1) / std::max<std::size_t>(count - 1, 1)]);
  }
  return kept;
}

// Whole numbers at even ratios.
std::set<std::int64_t> steps_between(double low, double high) {
  std::set<std::int64_t> values;
  for (int i = 0; i <= kCurvePoints; ++i) {
    values.insert(std::llround(low * std::pow(high / low, 1.0 * i / kCurvePoints)));
  }
  return values;
}

// One chart: the model along some configurations, and those of them that were timed.
std::string draw(const ThroughputModel& model, const StepTimes& times, Chart chart,
                 const std::map<std::int64_t, ProfileKey>& path) {
  Chart::Line band{.style = "band", .tooltip = "90% interval"};
  Chart::Line predicted{.tooltip = "predicted"};
  Chart::Line measured{.style = "run1 lone", .tooltip = "measured", .joined = false};
  for (const auto& [position, key] : path) {
    const auto x = static_cast<double>(position);
    const Allocation allocation{key.num_nodes, key.num_replicas};
    const auto [low, high] = model.optim_step_interval(allocation, key.local_bsz);
    band.dots.push_back({x, high});
    band.floor.push_back({x, low});
    predicted.dots.push_back({x, model.optim_step_time(allocation, key.local_bsz)});
    if (const auto found = times.find(key); found != times.end()) {
      measured.dots.push_back({x, found->second});
    }
  }
  chart.x_max = static_cast<double>(path.rbegin()->first);
  chart.lines = {band, predicted, measured};
  return render_chart(chart);
}

std::string by_batch(const ThroughputModel& model, const StepTimes& times) {
  std::set<Allocation> allocations;
  for (const auto& [key, time] : times) allocations.insert({key.num_nodes, key.num_replicas});
  const double low = std::max(1.0, static_cast<double>(model.measured().min_local_bsz) / 2);
  const double high = std::min(2 * static_cast<double>(model.measured().max_local_bsz), 1e18);
  std::string figures;
  for (const auto [nodes, replicas] : spread(allocations, kMostAllocations)) {
    std::map<std::int64_t, ProfileKey> path;
    for (const std::int64_t batch : steps_between(low, high))
      path[batch] = {nodes, replicas, batch};
    for (const auto& [key, time] : times) {
      if (key.num_nodes == nodes && key.num_replicas == replicas) path[key.local_bsz] = key;
    }
    const Chart chart{.x_label = "local batch",
                      .may_be_logarithmic = true,
                      .logarithmic_from = static_cast<double>(path.begin()->first)};
    figures += render_figure(
        fmt::format("{} on {}", count_text(replicas, "replica"), count_text(nodes, "node")), "",
        draw(model, times, chart, path));
  }
  const bool cut = allocations.size() > kMostAllocations;
  return fmt::format("<div class=charts>{}</div>{}", figures,
                     cut ? muted(fmt::format("These are {} of the {} allocations that were timed.",
                                             kMostAllocations, allocations.size()))
                         : "");
}

// Of those that were timed most often, the middle one.
std::int64_t usual_batch(const StepTimes& times) {
  std::map<std::int64_t, int> rows;
  int most = 0;
  for (const auto& [key, time] : times) most = std::max(most, ++rows[key.local_bsz]);
  std::erase_if(rows, [&](const auto& entry) { return entry.second < most; });
  return std::next(rows.begin(), (std::ssize(rows) - 1) / 2)->first;
}

std::string by_allocation(const ThroughputModel& model, const StepTimes& times) {
  constexpr std::int64_t kMostReplicas = std::numeric_limits<int>::max();
  const std::int64_t batch = usual_batch(times);
  const MeasuredRange& range = model.measured();
  const std::string remark = fmt::format("local batch {}", batch);
  std::map<std::int64_t, ProfileKey> on_one_node;
  for (const std::int64_t count : steps_between(1, std::max(2, range.max_replicas_per_node))) {
    on_one_node[count] = {1, static_cast<int>(count), batch};
  }
  std::set<int> node_sizes{range.max_replicas_per_node};
  std::set<std::int64_t> node_counts = steps_between(1, std::max(4.0, 2.0 * range.max_nodes));
  for (const auto& [key, time] : times) {
    if (key.local_bsz != batch || key.num_replicas % key.num_nodes != 0) continue;
    node_sizes.insert(key.num_replicas / key.num_nodes);
    node_counts.insert(key.num_nodes);
    if (key.num_nodes == 1) on_one_node[key.num_replicas] = key;
  }
  std::string figures =
      render_figure("One node", remark,
                    draw(model, times, {.x_label = "replicas", .whole_x = true}, on_one_node));
  for (const int size : spread(node_sizes, kMostNodeSizes)) {
    std::map<std::int64_t, ProfileKey> path;
    for (const std::int64_t nodes : node_counts) {
      if (nodes > kMostReplicas / size) break;
      path[nodes] = {static_cast<int>(nodes), static_cast<int>(nodes * size), batch};
    }
    figures += render_figure(count_text(size, "replica") + " a node", remark,
                             draw(model, times, {.x_label = "nodes", .whole_x = true}, path));
  }
  return fmt::format("<div class=charts>{}</div>", figures);
}

std::string verdict(const FitResult& fit) {
  std::string text = fmt::format("The mean error is {:.1f}% on the {} fitted", 100 * fit.mean_error,
                                 count_text(fit.rows_used, "row"));
  if (fit.left_out) {
    text += fmt::format(
        ", and {:.1f}% on {} left out of the fit, where {:.0f}% were inside their 90% interval",
        100 * fit.left_out->mean_error,
        fit.left_out->whole_allocations ? "whole allocations" : "rows",
        100 * fit.left_out->coverage);
  }
  return fmt::format("<p id=\"bottleneck\">{}.</p>\n", text);
}

std::string worst_rows(const FitResult& fit) {
  std::string rows;
  for (const auto& [key, measured, predicted] : fit.worst_rows) {
    rows += fmt::format(
        "<tr><td>{}</td><td>{}</td><td>{}</td><td>{}</td><td>{}</td><td>{:+.1f}%</td></tr>\n",
        key.num_nodes, key.num_replicas, key.local_bsz, duration_text(measured),
        duration_text(predicted), 100 * (predicted / measured - 1));
  }
  return fmt::format(
      "<div class=scrolls><table><tr><th>nodes</th><th>replicas</th><th>local batch</th>"
      "<th>measured</th><th>predicted</th><th>error</th></tr>\n{}</table></div>",
      rows);
}

std::string gaps(const FitResult& fit) {
  std::string items;
  for (const DataGap& gap : fit.gaps) {
    items += fmt::format("<li>{}<br><span class=muted>To settle it, {}.</span></li>\n",
                         escape_html(gap.unknown), escape_html(gap.measurement));
  }
  return items.empty() ? muted("Nothing: the rows show every term.") : "<ul>" + items + "</ul>";
}

}  // namespace

std::string render_fit(const std::string& title, const ProfileTable& profile, const FitResult& fit,
                       const std::vector<std::string>& notes) {
  std::string page = verdict(fit);
  if (const StepTimes times = optimizer_steps(profile); !times.empty()) {
    page += muted(
        "The charts show an optimizer step in seconds. Dots are measured, the line is predicted, "
        "and the band is its 90% interval.");
    page += section("allocations", "By allocation", by_allocation(fit.model, times));
    page += section("batches", "By local batch", by_batch(fit.model, times));
  }
  page += fmt::format("<div class=columns>\n{}{}</div>\n",
                      section("worst", "Worst rows", worst_rows(fit)),
                      section("gaps", "What the data cannot tell", gaps(fit)));
  std::string fine_print;
  for (const std::string& note : notes) fine_print += muted(note);
  if (!fine_print.empty()) page += section("notes", "Notes", fine_print);
  return html_page(title, page);
}

}  // namespace limber::cli
