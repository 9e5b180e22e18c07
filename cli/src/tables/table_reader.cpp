#include "table_reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "limber/base/error.hpp"
#include "table_form.hpp"
#include "table_numbers.hpp"

namespace limber::tables {
namespace {

constexpr const char* kRateUnits = "samples or steps a second";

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
    read_caption();
    const auto unit = unit_in_title(fmt::format("{}", fmt::join(record_.cells, " ")));
    if (!unit || !time || time->unit) continue;
    title_unit_ = unit;
    title_line_ = record_.line;
  }
}

void TableReader::read_caption() {
  const RateUnit stated = RateUnit::in_text(fmt::format("{}", fmt::join(record_.cells, " ")));
  if (stated == RateUnit{}) return;
  // The lines of one title add up, but a caption among the rows starts afresh.
  title_rate_ = data_rows_ == 0 ? title_rate_.or_else(stated) : stated;
  title_rate_line_ = record_.line;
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
  const std::optional<Column> rate = layout_.rate_column();
  if (!rate) return;
  column_rate_ = RateUnit::of_cell(layout_.headings[layout_.places[*rate]->index]);
  const auto per_replica = [](const auto& each) { return parse_rate(each) == kReplicaThroughput; };
  if (rate == kThroughput && std::ranges::any_of(layout_.headings, per_replica)) {
    column_rate_.scope = RateUnit::Scope::kJob;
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
    last_title_rate_ = title_rate_;
    return true;
  }
  if (data_rows_ == 0) {
    throw UsageError(
        fmt::format("there are no data rows under the header on line {}", header_line_));
  }
  if (layout_.rate_column() && column_rate_.or_else(title_rate_).column() !=
                                   column_rate_.or_else(last_title_rate_).column()) {
    throw UsageError(fmt::format(
        "line {}: this note changes the unit of the throughput above it; state the unit in the "
        "heading, as samples or steps a second",
        title_rate_line_));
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
  read_caption();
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
  const std::optional<Column> rate = layout_.rate_column();
  // In the first column, words may be a caption.
  const bool has_rate =
      rate && has_value(*rate) &&
      (layout_.places[*rate]->index > 0 || RateUnit::in_text(text(*rate)) != RateUnit{});
  if (has_rate) column_rate_ = with_unit_of(text(*rate), column_rate_);
  const auto is_unit = [](const std::string& each) { return parse_unit(each).has_value(); };
  if (std::ranges::none_of(record_.cells, is_unit)) return has_rate;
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
  if (!unit && layout_.unit_index) unit = parse_unit(cell(*layout_.unit_index));
  const auto [exponent, multiple] = unit.value_or(title_unit_.value_or(Unit{}));
  return amount(column, number, exponent) * multiple;
}

RateUnit TableReader::with_unit_of(std::string_view stated, RateUnit unit) const {
  const RateUnit own = RateUnit::of_cell(stated);
  if (own.column() && !own.contradicts(unit)) return own.or_else(unit);
  throw UsageError(fmt::format("line {}: throughput is in {}, but must be in {}", record_.line,
                               tables::quoted(stated),
                               own.column() ? "the unit of its heading" : kRateUnits));
}

TableReader::Rate TableReader::rate(Column column) const {
  const auto [number, suffix] = number_and_suffix(text(column));
  const double value = amount(column, number, 0);
  if (value < 1e-30) refuse(column, "be above 0");
  RateUnit unit = suffix.empty() ? column_rate_ : with_unit_of(suffix, column_rate_);
  if (layout_.unit_index) unit = with_unit_of(cell(*layout_.unit_index), unit);
  const std::optional<Column> meaning = unit.or_else(title_rate_).column();
  if (!meaning) {
    throw UsageError(fmt::format(
        "line {}: the title gives throughput another unit than {}; if that is of something else, "
        "state the unit in the heading",
        title_rate_line_, kRateUnits));
  }
  return {value, *meaning};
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
