#pragma once

#include <string>
#include <string_view>

#include "table_layout.hpp"

// Finds a table's form from its first lines: the separator, the header and the decimal mark.
namespace limber::tables {

struct Header {
  Record record;
  Layout layout;
  char separator = ',';
};

/// The whole lines at the start, by which a table's form is judged.
std::string_view top_of(std::string_view text);

/// Reads the next record, and tidies its cells.
bool next_tidy(RecordReader& reader, Record& record);

bool is_number(const std::string& cell);

/// The first line that names all needed columns, or else the one that names most.
Header find_header(std::string_view top, Needs needs);

/// Blanks cannot show an empty heading. So rows may start with a name that has no heading, as
/// pandas and R print them, and a header with a "#" that has no column, as NumPy writes it.
void align_with_rows(std::string_view top, Header& header);

/// 1,024 is whole only if the decimal mark is a point. 0 for a number that is whole either way.
char mark_that_makes_whole(std::string_view number);

/// Judged by the numbers at the top of the table. Only "1,024" and its like depend on it.
char find_decimal_mark(std::string_view top, const Header& header);

}  // namespace limber::tables
