#include "curves.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "html.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "report_chart.hpp"

namespace limber::cli {
namespace {

using Cause = Timeline::Cause;
using Reader = std::function<std::optional<Scalar>(const Point&)>;

constexpr std::size_t kMaxScalarCharts = 24;
constexpr std::size_t kColours = 8;

constexpr std::string_view kSwitch =
    "<span class=switch><label><input type=radio name=axis id=by-step checked> by step</label>"
    "<label><input type=radio name=axis id=by-time> by time</label></span>";

bool is_loss(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name.find("loss") != std::string::npos;
}

Reader scalar_reader(const std::string& name) {
  return [name](const Point& point) {
    const auto found = point.scalars.find(name);
    return found == point.scalars.end() ? std::nullopt : std::optional(found->second);
  };
}

Reader own_reader(const std::string& name) {
  return [name](const Point& point) {
    const auto found = point.values.find(name);
    return found == point.values.end() ? std::nullopt
                                       : std::optional(Scalar{point.step, found->second});
  };
}

std::string style_of(std::size_t run) {
  return fmt::format("run{}{}", run % kColours, run / kColours % 2 == 1 ? " dashed" : "");
}

std::vector<Chart::Dot> dots_by_step(const Timeline& timeline, const Reader& read) {
  std::vector<Chart::Dot> dots;
  for (const Timeline::Launch& launch : timeline.launches) {
    for (const Point& point : launch.history.points) {
      const std::optional<Scalar> value = read(point);
      if (!value || value->step > launch.lasting_step) continue;
      dots.push_back({static_cast<double>(value->step), value->value});
    }
  }
  return dots;
}

std::vector<Chart::Dot> dots_by_time(const Timeline& timeline, const Reader& read, double unit) {
  std::vector<Chart::Dot> dots;
  for (const Timeline::Launch& launch : timeline.launches) {
    for (const Point& point : launch.history.points) {
      const double x = (launch.start + seconds_into_launch(point)) / unit;
      if (const std::optional<Scalar> value = read(point)) dots.push_back({x, value->value});
    }
  }
  return dots;
}

Chart::Launch mark_of(const Timeline::Launch& launch, double x) {
  const std::string replicas = count_text(launch.history.replicas, "replica");
  const char* const what = launch.cause == Cause::kResize  ? "Live resize"
                           : launch.cause == Cause::kRerun ? "Rerun"
                                                           : "Restart";
  return {x, replicas,
          fmt::format("{} after step {} on {}{}", what, launch.history.step, replicas,
                      launch.wait ? ", " + duration_text(*launch.wait) + " later" : "")};
}

std::string both_charts(Runs runs, const Reader& read, const Chart& form) {
  double longest = 0;
  for (const ReportData& run : runs) longest = std::max(longest, run.timeline.running_seconds);
  const auto [unit, unit_name] = longest < 300     ? std::pair(1.0, "seconds")
                                 : longest < 18000 ? std::pair(60.0, "minutes")
                                                   : std::pair(3600.0, "hours");
  Chart by_step = form;
  by_step.x_label = "step";
  by_step.whole_x = true;
  Chart by_time = form;
  by_time.x_label = fmt::format("{} running", unit_name);
  by_time.x_max = longest / unit;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const ReportData& run = runs[i];
    by_step.lines.push_back({dots_by_step(run.timeline, read), style_of(i), run.name});
    by_time.lines.push_back({dots_by_time(run.timeline, read, unit), style_of(i), run.name});
    by_step.x_max = std::max(by_step.x_max, static_cast<double>(run.step));
    // A killed launch may have recorded a value in a step that it never completed.
    for (const Chart::Dot& dot : by_step.lines.back().dots)
      by_step.x_max = std::max(by_step.x_max, dot.x);
  }
  if (runs.size() == 1) {
    for (const Timeline::Launch& launch : runs[0].timeline.launches) {
      by_time.launches.push_back(mark_of(launch, launch.start / unit));
      if (launch.history.step > launch.lasting_step) continue;
      by_step.launches.push_back(mark_of(launch, static_cast<double>(launch.history.step)));
    }
  }
  return fmt::format("<div class=by-step>{}</div><div class=by-time>{}</div>",
                     render_chart(by_step), render_chart(by_time));
}

// What a line cannot show: its last value exactly, and the values that are missing from it.
std::string remark_on(Runs runs, const std::string& name) {
  std::int64_t left_out = 0;
  for (const ReportData& run : runs) {
    left_out += std::ranges::count_if(dots_by_step(run.timeline, scalar_reader(name)),
                                      [](const Chart::Dot& dot) { return !std::isfinite(dot.y); });
  }
  const std::optional<double> latest =
      runs.size() == 1 ? latest_scalar(runs[0], name) : std::nullopt;
  std::string text = latest ? "latest " + scalar_text(*latest) : "";
  if (left_out == 0) return text;
  return fmt::format("{}{}{} not finite", text, latest ? "; " : "", count_text(left_out, "point"));
}

std::string trainer_curves(Runs runs) {
  const std::vector<std::string> names = scalar_names(runs);
  if (names.empty())
    return muted("For a loss curve here, call job.scalar(\"loss\", loss) in the trainer.");
  std::string figures;
  for (const std::string& name : std::span(names).first(std::min(names.size(), kMaxScalarCharts))) {
    figures +=
        render_figure(name, remark_on(runs, name),
                      both_charts(runs, scalar_reader(name),
                                  {.from_zero = false, .may_be_logarithmic = is_loss(name)}));
  }
  std::string html = fmt::format("<div class=charts>{}</div>", figures);
  if (names.size() > kMaxScalarCharts) {
    html += muted(fmt::format("TensorBoard shows {} more.", names.size() - kMaxScalarCharts));
  }
  return html;
}

std::string own_curves(Runs runs) {
  return fmt::format(
      "<div class=charts>{}{}{}</div>",
      render_figure("Batch size", "", both_charts(runs, own_reader("batch_size"), {})),
      render_figure("Gradient noise scale", "in samples",
                    both_charts(runs, own_reader("noise_scale"), {.may_be_logarithmic = true})),
      render_figure("Goodput", "in useful samples a second",
                    both_charts(runs, own_reader("goodput"), {})));
}

// The launches stand side by side, since a day in a queue would squeeze the curves to nothing.
std::string fine_print(Runs runs) {
  const auto interrupted = [](const ReportData& run) { return run.timeline.launches.size() > 1; };
  if (std::ranges::none_of(runs, interrupted)) return "";
  std::string by_step = "Steps that were undone are left out.";
  std::string by_time = "The waits between launches are cut out.";
  if (runs.size() == 1) {
    const Timeline& timeline = runs[0].timeline;
    const std::string marks = "Dashed lines mark where the job started again. ";
    by_step = marks + (timeline.undone_steps > 0 ? by_step : "");
    by_time = marks + fmt::format("It ran for {}; the {} of waiting in between are cut out.",
                                  duration_text(timeline.running_seconds),
                                  duration_text(timeline.waiting_seconds));
  }
  return fmt::format("<div class=by-step>{}</div><div class=by-time>{}</div>", muted(by_step),
                     muted(by_time));
}

}  // namespace

std::vector<std::string> scalar_names(Runs runs) {
  std::set<std::string> seen;
  for (const ReportData& run : runs) {
    for (const Timeline::Launch& launch : run.timeline.launches) {
      for (const Point& point : launch.history.points) {
        for (const auto& [name, scalar] : point.scalars) seen.insert(name);
      }
    }
  }
  std::vector<std::string> names(seen.begin(), seen.end());
  std::ranges::stable_partition(names, is_loss);
  return names;
}

std::optional<double> latest_scalar(const ReportData& run, const std::string& name) {
  const std::vector<Chart::Dot> dots = dots_by_step(run.timeline, scalar_reader(name));
  return dots.empty() ? std::nullopt : std::optional(dots.back().y);
}

std::string scalar_text(double value) {
  return std::isfinite(value) ? fmt::format("{:.4g}", value) : "not finite";
}

std::string legend_entry(Runs runs, std::size_t index) {
  return fmt::format(
      R"(<svg class=key width="22" height="10"><path class="line {}" d="M1 5h20"/></svg>{})",
      style_of(index), escape_html(runs[index].name));
}

std::string render_curves(Runs runs) {
  std::string legend;
  for (std::size_t i = 0; runs.size() > 1 && i < runs.size(); ++i) {
    legend += fmt::format("<span>{}</span>", legend_entry(runs, i));
  }
  return section("scalars", fmt::format("Curves{}", kSwitch),
                 fmt::format("<div class=legend>{}</div>{}<div id=\"curves\">{}</div>{}", legend,
                             trainer_curves(runs), own_curves(runs), fine_print(runs)));
}

}  // namespace limber::cli
