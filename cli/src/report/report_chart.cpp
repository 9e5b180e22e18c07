#include "report_chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "html.hpp"
#include "limber/metrics/internal/wording.hpp"

namespace limber::cli {
namespace {

// Heights are in pixels, and widths in percent of the plot, so that text keeps its size.
constexpr double kHeight = 204;
constexpr double kTop = 20;
constexpr double kBottom = 168;
constexpr double kNarrowestPlotPixels = 250;
constexpr double kLetterPixels = 6.5;
constexpr double kColumns = 500;
constexpr double kLogarithmicSpan = 10;
// Keeps the arithmetic of an axis clear of overflow and underflow.
constexpr double kLargest = 1e100;

struct Axis {
  double low = 0;
  double high = 1;
  double tick = 1;
  bool logarithmic = false;  // then those three are exponents

  [[nodiscard]] double share(double value) const {
    return ((logarithmic ? std::log10(value) : value) - low) / (high - low);
  }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    if (logarithmic && high - low < 2.5) {
      for (double power = std::floor(low); power < high; ++power) {
        for (const double digit : {1, 2, 5}) values.push_back(digit * std::pow(10, power));
      }
      std::erase_if(values, [&](double value) { return share(value) < 0 || share(value) > 1; });
      return values;
    }
    for (double i = std::ceil(low / tick); i * tick <= high + tick / 1e3; ++i) {
      values.push_back(logarithmic ? std::pow(10, i * tick) : i * tick + 0.0);  // never -0
    }
    return values;
  }

  // With enough digits to tell the ticks apart.
  [[nodiscard]] std::string label(double value) const {
    const int digits = 1 + static_cast<int>(std::floor(std::log10(std::max(-low, high))) -
                                            std::floor(std::log10(tick) + 1e-9));
    return logarithmic || digits <= 3 ? quantity_text(value)
                                      : fmt::format("{:.{}g}", value, digits);
  }
};

// It has a few round ticks.
Axis axis_over(double low, double high) {
  if (!(high - low > 1 / kLargest && high < 2 * kLargest)) return {0, 1, 1};
  const double rough = (high - low) / 6;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  const double tick = power * (rough <= power       ? 1
                               : rough <= 2 * power ? 2
                               : rough <= 5 * power ? 5
                                                    : 10);
  return {low, high, tick};
}

Axis y_axis_for(const Chart& chart, const std::vector<Chart::Line>& lines) {
  double low = HUGE_VAL;
  double high = -HUGE_VAL;
  for (const Chart::Line& line : lines) {
    const auto [least, most] = std::ranges::minmax(line.dots, {}, &Chart::Dot::y);
    low = std::min(low, least.y);
    high = std::max(high, most.y);
  }
  const bool logarithmic = chart.may_be_logarithmic && low > 0 && high >= kLogarithmicSpan * low;
  if (logarithmic) {
    low = std::log10(low);
    high = std::log10(high);
  } else if (chart.from_zero || high - low <= 1e-9 * std::abs(high)) {
    low = std::min(low, 0.0);
    high = std::max(high, 0.0);
  }
  const double margin = 0.05 * (high - low);
  Axis axis = axis_over(low == 0 ? low : low - margin, high + margin);
  if (logarithmic) axis.tick = std::ceil(axis.tick);
  axis.logarithmic = logarithmic;
  return axis;
}

// Averages the dots that fall on one column.
std::vector<Chart::Dot> thinned(const std::vector<Chart::Dot>& dots, const Axis& x_axis) {
  std::vector<Chart::Dot> result;
  double column = -1;
  double count = 0;
  for (const Chart::Dot& dot : dots) {
    if (!(std::abs(dot.y) < kLargest && x_axis.share(dot.x) >= 0 && x_axis.share(dot.x) <= 1))
      continue;
    if (const double own = std::floor(x_axis.share(dot.x) * kColumns); own > column) {
      column = own;
      count = 1;
      result.push_back(dot);
    } else {
      result.back().y += (dot.y - result.back().y) / ++count;
    }
  }
  return result;
}

std::string centred(double percent, double y, const std::string& text) {
  return fmt::format(R"(<text x="{:.1f}%" y="{}" text-anchor="middle">{}</text>)", percent, y,
                     escape_html(text));
}

std::string render_launches(const std::vector<Chart::Launch>& launches, const Axis& x_axis) {
  constexpr double kClosestMarks = 1;
  std::string svg;
  double last_mark = -kClosestMarks;
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const double left = 100 * x_axis.share(launches[i].x);
    const double right = i + 1 < launches.size() ? 100 * x_axis.share(launches[i + 1].x) : 100;
    const double label_pixels = kLetterPixels * static_cast<double>(launches[i].label.size());
    if ((right - left) / 100 * kNarrowestPlotPixels >= label_pixels) {
      svg += centred((left + right) / 2, kTop - 6, launches[i].label);
    }
    if (i == 0 || !(left - last_mark >= kClosestMarks && left <= 100)) continue;
    last_mark = left;
    svg += fmt::format(
        R"(<line class="restart" x1="{0:.1f}%" x2="{0:.1f}%" y1="4" y2="{1}"><title>{2}</title></line>)",
        left, kBottom, escape_html(launches[i].tooltip));
  }
  return svg;
}

}  // namespace

std::string render_chart(const Chart& chart) {
  Axis x_axis = axis_over(0, chart.x_max);
  if (chart.logarithmic_from > 0) {
    x_axis = axis_over(std::log10(chart.logarithmic_from), std::log10(chart.x_max));
    x_axis.logarithmic = true;
  }
  if (chart.whole_x || x_axis.logarithmic) x_axis.tick = std::ceil(x_axis.tick);
  std::vector<Chart::Line> lines;
  for (const Chart::Line& line : chart.lines) {
    std::vector<Chart::Dot> dots = thinned(line.dots, x_axis);
    // A band's outline goes back along its floor.
    const std::vector<Chart::Dot> floor = thinned(line.floor, x_axis);
    dots.insert(dots.end(), floor.rbegin(), floor.rend());
    if (!dots.empty()) lines.push_back({std::move(dots), line.style, line.tooltip, line.joined});
  }
  if (lines.empty()) return muted("Nothing to draw yet.");
  const Axis y_axis = y_axis_for(chart, lines);
  const auto y_of = [&](double y) { return kBottom - y_axis.share(y) * (kBottom - kTop); };

  std::string svg;
  std::size_t letters = 4;
  for (const double y : y_axis.ticks()) {
    letters = std::max(letters, y_axis.label(y).size());
    svg += fmt::format(
        R"(<line class="grid" x2="100%" y1="{0:.1f}" y2="{0:.1f}"/><text x="-6" y="{0:.1f}" dy="4" text-anchor="end">{1}</text>)",
        y_of(y), y_axis.label(y));
  }
  for (const double x : x_axis.ticks()) {
    svg += centred(100 * x_axis.share(x), kBottom + 15, x_axis.label(x));
  }
  svg += centred(50, kHeight - 5, chart.x_label) + render_launches(chart.launches, x_axis);
  svg += fmt::format(R"(<svg viewBox="0 0 1000 {}" preserveAspectRatio="none">)", kHeight);
  for (const Chart::Line& line : lines) {
    std::string path;
    for (const Chart::Dot& dot : line.dots) {
      path += fmt::format("{}{:.0f} {:.1f}",
                          path.empty()  ? "M"
                          : line.joined ? "L"
                                        : "h.01M",
                          1000 * x_axis.share(dot.x), y_of(dot.y));
    }
    // The closing stroke of next to no length makes a lone dot visible.
    svg += fmt::format(R"(<path class="line {}{}" d="{}h.01"><title>{}</title></path>)", line.style,
                       line.dots.size() == 1 ? " lone" : "", path, escape_html(line.tooltip));
  }
  return fmt::format(
      R"(<div class=plot style="margin-left: {:.0f}px"><svg width="100%" height="{}" role="img" aria-label="by {}">{}</svg></svg></div>)",
      8 + kLetterPixels * static_cast<double>(letters), kHeight, escape_html(chart.x_label), svg);
}

std::string render_figure(const std::string& title, const std::string& remark,
                          const std::string& charts) {
  return fmt::format(
      "<figure><figcaption><b>{}</b> <span class=muted>{}</span></figcaption>{}</figure>\n",
      escape_html(title), escape_html(remark), charts);
}

}  // namespace limber::cli
