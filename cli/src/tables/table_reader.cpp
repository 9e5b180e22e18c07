#include "table_reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "limber/base/error.hpp"
#include "table_numbers.hpp"

namespace limber::tables {
namespace {

constexpr std::size_t kTopBytes = std::size_t{1} << 18;
constexpr int kHeaderSearchRecords = 200;

// The whole lines at the start, by which a table's form is judged.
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

std::pair<std::string_view, std::string_view> number_and_suffix(std::string_view cell) {
  const std::size_t end = cell.find_last_of("0123456789.") + 1;
  return {cell.substr(0, end), cell.substr(end)};
}

std::string_view advice_for(Column missing) {
  if (missing == kLocalBatch) {
    return ". A batch size must say which it is: local_bsz or global_batch_size";
  }
  return missing == kStepTime ? ". Samples or steps a second would also do, but not tokens" : "";
}

struct Header {
  Record record;
  Layout layout;
  char separator = ',';
};

// The first line that names all needed columns, or else the one that names most.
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

// Blanks cannot show an empty heading. So rows may start with a name that has no heading, as pandas
// and R print them, and a header with a "#" that has no column, as NumPy writes it.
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

// 1,024 is whole only if the decimal mark is a point. 0 for a number that is whole either way.
char mark_that_makes_whole(std::string_view number) {
  if (!is_ambiguous(number) || number.ends_with("000")) return 0;
  return number[number.size() - 4] == '.' ? ',' : '.';
}

// Judged by the numbers at the top of the table. Only "1,024" and its like depend on it.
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

}  // namespace

TableReader::TableReader(std::istream& input, Needs needs)
    : needs_(needs), text_(read_text(input)) {
  const std::string_view top = top_of(text_);
  Header header = find_header(top, needs);
  if (header.separator == ' ') align_with_rows(top, header);
  adopt_header(header.record);
  decimal_mark_ = find_decimal_mark(top, header);
  records_.emplace(text_, header.separator);
  read_titles();
}

// Reads up to the end of the header.
void TableReader::read_titles() {
  const auto& time = layout_.places[layout_.rate_column() ? kSyncTime : kStepTime];
  while (next_tidy(*records_, record_) && record_.line < header_line_) {
    const auto unit = unit_in_title(fmt::format("{}", fmt::join(record_.cells, " ")));
    if (!unit || !time || time->unit) continue;
    title_unit_ = unit;
    title_line_ = record_.line;
  }
}

void TableReader::adopt_header(const Record& header) {
  layout_ = Layout(header, needs_);
  header_line_ = header.line;
  if (layout_.missing) {
    throw UsageError(fmt::format("line {}: the column {} is missing; the header has {}{}",
                                 header.line, column_name(*layout_.missing), listed(header.cells),
                                 advice_for(*layout_.missing)));
  }
  if (layout_.repeated) {
    throw UsageError(fmt::format("line {}: two columns name {}, but only one may", header.line,
                                 column_name(*layout_.repeated)));
  }
}

bool TableReader::next() {
  while (next_tidy(*records_, record_)) {
    if (record_.open_quote) {
      throw UsageError(fmt::format("line {}: a quote is never closed", record_.line));
    }
    if (!is_data_row()) continue;
    const auto last =
        std::ranges::find_if_not(record_.cells.rbegin(), record_.cells.rend(), &std::string::empty);
    if (const std::size_t cells = record_.cells.rend() - last; cells > layout_.headings.size()) {
      throw UsageError(
          fmt::format("line {} has {} cells, but the header has {}; a cell that holds the "
                      "separator needs quotes",
                      record_.line, cells, layout_.headings.size()));
    }
    ++data_rows_;
    return true;
  }
  if (data_rows_ == 0) {
    throw UsageError(
        fmt::format("there are no data rows under the header on line {}", header_line_));
  }
  return false;
}

bool TableReader::is_data_row() {
  const bool aside = is_comment() || is_total();
  const std::string_view batch = text(layout_.batch_column());
  if (!aside && !batch.empty() && kDigits.find(batch.front()) != std::string_view::npos) {
    // Nearly every row ends here. A numbered caption lacks the other keys.
    if (has_allocation()) return true;
  }
  if (std::ranges::all_of(record_.cells, is_missing)) return false;
  if (const Layout named(record_, needs_); named.known >= 2 && !(aside && named.missing)) {
    adopt_header(record_);  // of a further table, joined to the first
    return false;
  }
  if (!aside && take_units_row()) return false;
  if (!aside && !is_caption()) return true;
  if (captions_++ == 0) first_caption_line_ = record_.line;
  return false;
}

bool TableReader::has_allocation() const {
  return has_value(kReplicas) || has_value(kReplicasPerNode) || has_value(kPlacement);
}

bool TableReader::is_comment() const {
  const std::string& first = record_.cells.front();
  if (!first.starts_with('#') || is_missing(first)) return false;
  if (first.ends_with('!') || first.ends_with('?')) return is_caption();  // #DIV/0! and #NAME?
  // "#1" is a run's number, unless it stands where a value should.
  return first.find_first_not_of(kDigits, 1) != std::string::npos ||
         std::ranges::any_of(layout_.places, [](const auto& at) { return at && at->index == 0; });
}

bool TableReader::is_total() const {
  const auto label = std::ranges::find_if_not(record_.cells, is_missing);
  if (label == record_.cells.end()) return false;
  const std::string letters = letters_of(*label);
  // A whole column may say "mean", but then its rows have their keys.
  const bool keyed = has_value(layout_.batch_column()) && has_allocation() &&
                     label->data() != text(kNodes).data() &&
                     label->data() != text(kReplicas).data();
  return letters == "total" || letters == "totals" || letters == "grandtotal" ||
         letters == "subtotal" || letters == "sum" ||
         (!keyed && (letters == "mean" || letters == "average"));
}

bool TableReader::take_units_row() {
  const auto has_digit = [](const std::string& each) {
    return each.find_first_of(kDigits) != std::string::npos;
  };
  if (std::ranges::any_of(record_.cells, has_digit)) return false;
  if (const auto rate = layout_.rate_column(); rate && text(*rate).find('/') != std::string::npos) {
    if (parse_rate(text(*rate)) != rate) refuse(*rate, "be the unit that its heading implies");
  }
  const auto is_unit = [](const std::string& each) { return parse_unit(each).has_value(); };
  if (std::ranges::none_of(record_.cells, is_unit)) return false;
  for (int index = kStepTime; index < kNumColumns; ++index) {
    const auto column = static_cast<Column>(index);
    if (!has_value(column)) continue;
    std::optional<Unit>& unit = layout_.places[column]->unit;
    const std::optional<Unit> stated = parse_unit(text(column));
    if (!stated || (unit && unit != stated)) refuse(column, "be the column's unit of time");
    unit = stated;
  }
  return true;
}

// A line of words alone. The record must not be blank.
bool TableReader::is_caption() const {
  const auto label = std::ranges::find_if_not(record_.cells, is_missing);
  const std::string letters = letters_of(*label);
  // A data row with the wrong separator is one cell too, but it is mostly digits.
  const auto digits = std::ranges::count_if(letters, [](char c) { return c >= '0' && c <= '9'; });
  const bool wordy = letters.front() > '9' || 2 * digits < std::ssize(letters);
  return wordy && (std::all_of(label + 1, record_.cells.end(), is_missing) ||
                   std::ranges::none_of(record_.cells, is_number));
}

std::string_view TableReader::cell(std::size_t index) const {
  return index < record_.cells.size() ? record_.cells[index] : std::string_view();
}

std::string_view TableReader::text(Column column) const {
  const auto& place = layout_.places[column];
  return place ? cell(place->index) : std::string_view();
}

std::int64_t TableReader::whole(Column column, std::int64_t least, std::int64_t most) const {
  const std::string_view number = text(column);
  const char mark = decimal_mark_ != 0 ? decimal_mark_ : mark_that_makes_whole(number);
  if (mark == 0 && is_ambiguous(number)) {
    refuse(column, "be written without a thousands mark, which here could be a decimal mark");
  }
  const std::optional<double> value = parse_number(number, mark == 0 ? '.' : mark);
  if (!value || *value != std::floor(*value)) refuse(column, "be a whole number");
  if (*value < static_cast<double>(least)) refuse(column, fmt::format("be at least {}", least));
  if (*value > static_cast<double>(most)) refuse(column, fmt::format("be at most {}", most));
  return static_cast<std::int64_t>(*value);
}

double TableReader::amount(Column column, std::string_view number, int exponent) const {
  if (decimal_mark_ == 0 && is_ambiguous(number)) {
    refuse(column, "have one more decimal, or no mark: it could be a fraction or thousands");
  }
  const auto value = parse_number(number, decimal_mark_ == 0 ? '.' : decimal_mark_, exponent);
  if (!value) refuse(column, "be a number");
  if (*value < 0) refuse(column, "not be negative");
  if (*value > 1e30) refuse(column, "be at most 1e30");
  return *value;
}

double TableReader::seconds(Column column) const {
  const auto [number, suffix] = number_and_suffix(text(column));
  std::optional<Unit> unit = layout_.places[column]->unit;
  if (!suffix.empty()) {
    const std::optional<Unit> own = parse_unit(suffix);
    if (!own) refuse(column, "be a number");
    if (unit && unit != own) refuse(column, "be in the unit of its heading");
    unit = own;
  }
  const auto [exponent, multiple] = unit.value_or(title_unit_.value_or(Unit{}));
  return amount(column, number, exponent) * multiple;
}

double TableReader::rate(Column column) const {
  const auto [number, suffix] = number_and_suffix(text(column));
  if (!suffix.empty() && parse_rate(suffix) != column) {
    refuse(column, "be a number, in the unit that its heading implies");
  }
  const double value = amount(column, number, 0);
  if (value < 1e-30) refuse(column, "be above 0");
  return value;
}

void TableReader::refuse(Column column, std::string_view rule) const {
  const std::string_view value = text(column);
  throw UsageError(fmt::format("line {}: {} is {}, but must {}", record_.line, column_name(column),
                               value.empty() ? "empty" : tables::quoted(value), rule));
}

std::vector<std::string> TableReader::notes() const {
  std::vector<std::string> notes;
  if (const auto others = layout_.other_headings(); !others.empty()) {
    notes.push_back("ignored the columns " + listed(others));
  }
  if (title_unit_) {
    notes.push_back(fmt::format("took the unit of time from the title on line {}", title_line_));
  }
  if (captions_ > 0) {
    notes.push_back(fmt::format("ignored {} of comments, captions or totals, from line {}",
                                captions_ == 1 ? "1 line" : fmt::format("{} lines", captions_),
                                first_caption_line_));
  }
  return notes;
}

}  // namespace limber::tables
