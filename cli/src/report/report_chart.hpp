#pragma once

#include <string>
#include <vector>

namespace limber::cli {

struct Chart {
  struct Dot {
    double x = 0;
    double y = 0;
  };
  struct Line {
    std::vector<Dot> dots;  ///< By x. Those that are not finite are left out.
    std::string style;      ///< CSS classes.
    std::string tooltip;
    bool joined = true;
    std::vector<Dot> floor;  ///< If given, the area between these and the dots is drawn.
  };
  struct Launch {
    double x = 0;
    std::string label;
    std::string tooltip;  ///< Of the mark, which the first launch lacks.
  };

  std::string x_label;
  double x_max = 0;      ///< The axis starts at 0.
  bool whole_x = false;  ///< It counts something.
  bool from_zero = true;
  bool may_be_logarithmic = false;  ///< If the values are positive, and differ tenfold.
  std::vector<Line> lines;
  std::vector<Launch> launches;
  double logarithmic_from = 0;  ///< If above 0, the x axis is logarithmic and starts here.
};

/// An inline SVG that fills any width, and whose size is bounded however many dots a line has.
std::string render_chart(const Chart& chart);

/// `title` and `remark` are text, and `charts` HTML.
std::string render_figure(const std::string& title, const std::string& remark,
                          const std::string& charts);

}  // namespace limber::cli
