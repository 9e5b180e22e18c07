#include "html.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace limber::cli {
namespace {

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
#bottleneck { background: var(--panel); margin-top: 14px; padding: 10px 14px; border-radius: 6px;
  font-size: 15px; }
.columns, .charts { display: grid; gap: 4px 32px; }
.columns { grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); }
.charts { grid-template-columns: repeat(auto-fit, minmax(min(300px, 100%), 1fr)); margin-bottom: 8px; }
figure { margin: 0; display: flex; flex-direction: column; justify-content: space-between; }
figcaption span { margin-left: 6px; }
.switch { font-size: 14px; font-weight: 400; }
.switch label { margin-left: 16px; cursor: pointer; white-space: nowrap; }
.by-time, body:has(#by-time:checked) .by-step { display: none; }
body:has(#by-time:checked) .by-time { display: block; }
.legend { display: flex; flex-wrap: wrap; gap: 0 20px; margin-bottom: 6px; }
.key { margin-right: 6px; }
.plot { margin-right: 12px; }
svg { overflow: visible; }
svg text { font-size: 11px; fill: var(--muted); }
.grid { stroke: var(--rule); }
.line { fill: none; stroke: var(--blue); stroke-width: 1.8; stroke-linecap: round;
  stroke-linejoin: round; vector-effect: non-scaling-stroke; }
.run1 { stroke: var(--orange); } .run2 { stroke: #2a9d5c; } .run3 { stroke: #c04bb3; }
.run4 { stroke: #b59a00; } .run5 { stroke: #19a7b8; } .run6 { stroke: #e0404f; }
.run7 { stroke: var(--grey); } .dashed { stroke-dasharray: 5 5; }
.lone { stroke-width: 6; }
.band { fill: var(--blue); fill-opacity: 0.16; stroke: none; }
.ideal { stroke: var(--grey); stroke-width: 1; stroke-dasharray: 3 4; }
.restart { stroke: var(--orange); stroke-width: 1.5; stroke-dasharray: 4 3; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 0 2px 10px; text-align: right; white-space: nowrap; }
th { color: var(--muted); font-weight: 400; }
tr { border-bottom: 1px solid var(--rule); }
td.label { text-align: left; padding-left: 0; white-space: normal; overflow-wrap: normal; }
tr.total { font-weight: 600; }
.runs th { white-space: normal; overflow-wrap: normal; vertical-align: bottom; }
td.run { text-align: left; padding-left: 0; }
td.bar { width: 30%; }
td.bar div { height: 10px; min-width: 1px; border-radius: 2px; }
@media (max-width: 440px) { body { padding: 12px; } td.bar { width: 15%; } }
</style>
)";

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

std::string html_page(const std::string& title, const std::string& body) {
  return fmt::format("{0}<title>{1}: Limber report</title>\n<h1>{1}</h1>\n{2}</html>\n", kHead,
                     escape_html(title), body);
}

std::string muted(const std::string& text) {
  return fmt::format("<p class=muted>{}</p>\n", escape_html(text));
}

std::string section(std::string_view id, std::string_view title, const std::string& body) {
  return fmt::format("<section id=\"{}\"><h2>{}</h2>\n{}</section>\n", id, title, body);
}

}  // namespace limber::cli
