#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace limber::cli {

/// Any bytes as the text of an element or a quoted attribute.
std::string escape_html(std::string_view text);

struct Chart {
  struct Dot {
    double x = 0;
    double y = 0;
  };
  struct Line {
    std::vector<Dot> dots;  ///< By x. Those that are not finite are left out.
    std::string style;      ///< A CSS class.
  };
  struct Launch {
    double x = 0;
    std::string label;
    std::string tooltip;  ///< Of the mark, which the first launch lacks.
  };

  std::string title;
  std::string x_label;
  double x_max = 0;          ///< The axis starts at 0.
  bool logarithmic = false;  ///< The y axis.
  std::vector<Line> lines;
  std::vector<Launch> launches;
};

/// A figure with an inline SVG, whose size is bounded however many dots a line has.
std::string render_chart(const Chart& chart);

}  // namespace limber::cli
