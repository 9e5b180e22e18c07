#pragma once

#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <vector>

#include "table_cells.hpp"
#include "table_layout.hpp"
#include "table_rates.hpp"

namespace limber::tables {

/// Finds a table's separator, header and decimal mark, then walks its data rows.
class TableReader {
 public:
  TableReader(std::istream& input, Needs needs);
  TableReader(const TableReader&) = delete;
  TableReader& operator=(const TableReader&) = delete;

  /// Moves to the next data row. False at the end; throws there if there was no row at all.
  bool next();

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t line() const { return record_.line; }
  [[nodiscard]] std::int64_t header_line() const { return header_line_; }
  [[nodiscard]] std::string_view cell(std::size_t index) const;
  [[nodiscard]] std::string_view text(Column column) const;
  [[nodiscard]] bool has_value(Column column) const { return !is_missing(text(column)); }
  [[nodiscard]] std::int64_t whole(Column column, std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double seconds(Column column) const;

  struct Rate {
    double value;
    Column meaning;  ///< By its unit, wherever the table states that.
  };
  [[nodiscard]] Rate rate(Column column) const;

  /// Throws "line 5: local_bsz is "12B", but must " and the rule.
  [[noreturn]] void refuse(Column column, std::string_view rule) const;

  /// The columns and lines that were passed over so far.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  void adopt_header(const Record& header);
  void read_titles();
  bool is_data_row();
  bool take_units_row();
  void read_caption();
  [[nodiscard]] RateUnit with_unit_of(std::string_view stated, RateUnit unit) const;
  [[nodiscard]] double amount(Column column, std::string_view number, int exponent) const;
  [[nodiscard]] bool has_allocation() const;
  [[nodiscard]] bool is_comment() const;
  [[nodiscard]] bool is_total() const;
  [[nodiscard]] bool is_caption() const;

  Needs needs_;
  std::string text_;
  Layout layout_;
  std::optional<RecordReader> records_;
  Record record_;
  std::int64_t header_line_ = 0;
  char decimal_mark_ = 0;           // 0 while nothing settles it
  std::optional<Unit> title_unit_;  // for times that have no unit of their own
  std::int64_t title_line_ = 0;
  RateUnit column_rate_;  // by the heading and the row under it
  RateUnit title_rate_;   // for what they and the row leave unstated
  std::int64_t title_rate_line_ = 0;
  RateUnit last_title_rate_;  // as it was at the last data row
  std::int64_t data_rows_ = 0;
  std::int64_t captions_ = 0;
  std::int64_t first_caption_line_ = 0;
};

}  // namespace limber::tables
