#include "report_chart.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "limber/metrics/internal/wording.hpp"

namespace limber::cli {
namespace {

constexpr double kWidth = 360;
constexpr double kHeight = 200;
constexpr double kLeft = 46;
constexpr double kRight = 346;
constexpr double kTop = 20;
constexpr double kBottom = 164;
constexpr double kLetterWidth = 6;
// Keeps the arithmetic of an axis clear of overflow and underflow.
constexpr double kLargest = 1e100;

struct Axis {
  double low = 0;
  double high = 1;
  double tick = 1;

  [[nodiscard]] double share(double value) const { return (value - low) / (high - low); }

  [[nodiscard]] std::vector<double> ticks() const {
    std::vector<double> values;
    for (double i = std::ceil(low / tick); i * tick <= high + tick / 1e3; ++i) {
      values.push_back(i * tick + 0.0);  // never -0
    }
    return values;
  }
};

// Includes 0, and has a few round ticks.
Axis axis_over(double low, double high) {
  low = std::clamp(low, -kLargest, 0.0);
  high = std::clamp(high, 0.0, kLargest);
  if (!(high - low > 1 / kLargest)) high = low + 1;
  const double rough = (high - low) / 5;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  const double tick = power * (rough <= power       ? 1
                               : rough <= 2 * power ? 2
                               : rough <= 5 * power ? 5
                                                    : 10);
  return {low, high, tick};
}

// Averages the dots that fall on one unit of width.
std::vector<Chart::Dot> thinned(const std::vector<Chart::Dot>& dots, const Axis& x_axis,
                                bool logarithmic) {
  std::vector<Chart::Dot> result;
  double column = -1;
  double count = 0;
  for (Chart::Dot dot : dots) {
    if (logarithmic) dot.y = std::log10(dot.y);
    if (!(std::abs(dot.y) < kLargest && dot.x >= 0 && dot.x <= x_axis.high)) continue;
    if (const double own = std::floor(x_axis.share(dot.x) * (kRight - kLeft)); own > column) {
      column = own;
      count = 1;
      result.push_back(dot);
    } else {
      result.back().y += (dot.y - result.back().y) / ++count;
    }
  }
  return result;
}

}  // namespace

std::string escape_html(std::string_view text) {
  using nlohmann::json;
  const std::string valid =
      json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
  std::string escaped;
  for (const char letter : valid) {
    if (static_cast<unsigned char>(letter) < ' ' || letter == '\x7f') {
      escaped += "\uFFFD";
    } else if (std::string_view("&<>\"'").find(letter) != std::string_view::npos) {
      escaped += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

std::string render_chart(const Chart& chart) {
  const std::string title = escape_html(chart.title);
  const Axis x_axis = axis_over(0, chart.x_max);
  std::vector<Chart::Line> lines;
  double low = 0;
  double high = 0;
  for (const Chart::Line& line : chart.lines) {
    std::vector<Chart::Dot> dots = thinned(line.dots, x_axis, chart.logarithmic);
    for (const Chart::Dot& dot : dots) {
      low = std::min(low, dot.y);
      high = std::max(high, dot.y);
    }
    if (!dots.empty()) lines.push_back({std::move(dots), line.style});
  }
  if (lines.empty()) {
    return fmt::format(
        "<figure><figcaption>{}</figcaption><p class=muted>Not measured yet.</p></figure>\n",
        title);
  }
  Axis y_axis = axis_over(1.05 * low, 1.05 * high);
  if (chart.logarithmic) y_axis.tick = std::ceil(y_axis.tick);
  const auto x_of = [&](double x) { return kLeft + x_axis.share(x) * (kRight - kLeft); };
  const auto y_of = [&](double y) { return kBottom - y_axis.share(y) * (kBottom - kTop); };

  std::string svg = fmt::format(
      R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0}">)",
      title, kWidth, kHeight);
  for (const double y : y_axis.ticks()) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4}</text>)",
        kLeft, y_of(y), kRight, kLeft - 6, quantity_text(chart.logarithmic ? std::pow(10, y) : y));
  }
  const auto centred = [](double x, double y, const std::string& text) {
    return fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x, y, text);
  };
  for (const double x : x_axis.ticks()) svg += centred(x_of(x), kBottom + 15, quantity_text(x));
  svg += centred((kLeft + kRight) / 2, kHeight - 5, escape_html(chart.x_label));
  for (std::size_t i = 0; i < chart.launches.size(); ++i) {
    const Chart::Launch& launch = chart.launches[i];
    const double left = x_of(launch.x);
    const double right = i + 1 < chart.launches.size() ? x_of(chart.launches[i + 1].x) : kRight;
    if (right - left >= kLetterWidth * static_cast<double>(launch.label.size())) {
      svg += centred((left + right) / 2, kTop - 6, escape_html(launch.label));
    }
    if (i == 0) continue;
    svg += fmt::format(R"(<path class="restart" d="M{:.1f} 4V{}"><title>{}</title></path>)", left,
                       kBottom, escape_html(launch.tooltip));
  }
  for (const Chart::Line& line : lines) {
    std::string path;
    for (const Chart::Dot& dot : line.dots) {
      path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', x_of(dot.x), y_of(dot.y));
    }
    // The closing stroke of no length makes a lone dot visible.
    svg += fmt::format(R"(<path class="line {}{}" d="{}h0"/>)", line.style,
                       line.dots.size() == 1 ? " lone" : "", path);
  }
  return svg + "</svg></figure>\n";
}

}  // namespace limber::cli
