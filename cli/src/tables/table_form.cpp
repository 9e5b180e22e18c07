#include "table_form.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "limber/base/error.hpp"
#include "table_cells.hpp"
#include "table_numbers.hpp"

namespace limber::tables {
namespace {

constexpr std::size_t kTopBytes = std::size_t{1} << 18;
constexpr int kHeaderSearchRecords = 200;

}  // namespace

std::string_view top_of(std::string_view text) {
  if (text.size() < kTopBytes) return text;
  return text.substr(0, text.find_last_of("\r\n", kTopBytes - 1) + 1);
}

bool next_tidy(RecordReader& reader, Record& record) {
  if (!reader.next(record)) return false;
  std::ranges::for_each(record.cells, tidy);
  return true;
}

bool is_number(const std::string& cell) {
  return parse_number(cell, '.').has_value();
}

Header find_header(std::string_view top, Needs needs) {
  Header best;
  const auto rank = [](const Layout& layout, std::int64_t line) {
    const bool complete = layout.known > 0 && !layout.missing;
    return std::tuple(complete, complete ? -line : 0, layout.known);
  };
  for (const char separator : {',', ';', '\t', '|', ' '}) {
    RecordReader reader(top, separator);
    Record record;
    for (int i = 0; i < kHeaderSearchRecords && next_tidy(reader, record); ++i) {
      const Layout layout(record, needs);
      // A title's words can spell every column, but in a header they are the majority.
      if (separator == ' ' && std::ssize(layout.other_headings()) >= layout.known) continue;
      if (rank(layout, record.line) > rank(best.layout, best.record.line)) {
        best = {record, layout, separator};
      }
      if (!layout.missing) break;
    }
  }
  if (best.layout.known == 0) {
    throw UsageError(
        fmt::format("{}: a line near the top must name the columns num_nodes, num_replicas{}",
                    top.empty() ? "there is no text" : "there is no header",
                    needs == Needs::kKeys ? " and local_bsz" : ", local_bsz and step_time"));
  }
  return best;
}

void align_with_rows(std::string_view top, Header& header) {
  RecordReader reader(top, ' ');
  const auto filled = [](const Record& record) {
    return std::ssize(record.cells) - std::ranges::count(record.cells, "");
  };
  const auto is_number_or_none = [](const auto& cell) {
    return is_missing(cell) || is_number(cell);
  };
  std::set<std::ptrdiff_t> surpluses;
  std::set<std::string> starts;
  bool distinct_starts = true;
  bool all_numbers = true;
  for (Record record; next_tidy(reader, record);) {
    const bool numeric = std::ranges::count_if(record.cells, is_number) >= 3;
    if (record.line <= header.record.line || !numeric) continue;
    surpluses.insert(filled(record) - filled(header.record));
    distinct_starts = starts.insert(record.cells.front()).second && distinct_starts;
    all_numbers =
        all_numbers && std::all_of(record.cells.begin() + 1, record.cells.end(), is_number_or_none);
  }
  if (surpluses.size() != 1) return;
  std::vector<std::string>& headings = header.record.cells;
  if (surpluses.contains(-1) && headings.front() == "#") headings.erase(headings.begin());
  if (surpluses.contains(1) && distinct_starts && all_numbers) headings.emplace(headings.begin());
}

char mark_that_makes_whole(std::string_view number) {
  if (!is_ambiguous(number) || number.ends_with("000")) return 0;
  return number[number.size() - 4] == '.' ? ',' : '.';
}

char find_decimal_mark(std::string_view top, const Header& header) {
  std::set<char> proven;
  char implied = 0;
  bool has_comma = false;
  const Layout layout(header.record, Needs::kTimings);
  RecordReader reader(top, header.separator);
  for (Record record; next_tidy(reader, record);) {
    for (int column = 0; column < kNumColumns && record.line > header.record.line; ++column) {
      const auto& place = layout.places[column];
      if (!place || place->index >= record.cells.size()) continue;
      const std::string& cell = record.cells[place->index];
      const std::string_view number(cell.data(), cell.find_last_of(kDigits) + 1);
      if (!parse_number(number, '.')) continue;
      has_comma = has_comma || number.find(',') != std::string_view::npos;
      if (const char mark = proven_decimal_mark(number)) proven.insert(mark);
      if (column < kThroughput && implied == 0) implied = mark_that_makes_whole(number);
    }
  }
  if (!proven.empty()) return proven.size() == 1 ? *proven.begin() : '\0';
  if (implied != 0) return implied;
  // Spreadsheets separate with semicolons where the comma is the decimal mark.
  if (header.separator == ';') return has_comma ? ',' : '\0';
  return has_comma ? '\0' : '.';
}

}  // namespace limber::tables
