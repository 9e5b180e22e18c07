#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <string_view>
#include <vector>

namespace limber::tables {

/// All of a stream's text, with UTF-16 and UTF-32 turned into UTF-8. Other encodings pass as they
/// are, since they agree on all that a table of numbers needs.
std::string read_text(std::istream& input);

struct Record {
  std::vector<std::string> cells;
  std::int64_t line = 0;    ///< Where it starts, from 1.
  bool open_quote = false;  ///< The text ended, or passed the limit, inside quotes.
};

/// Splits text by the rules of RFC 4180, with any line ending. A space as the separator stands for
/// any run of blanks.
class RecordReader {
 public:
  /// The text must outlive the reader.
  RecordReader(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  /// Reads the next record, or returns false at the end of the text.
  bool next(Record& record);

 private:
  bool read_quoted(std::string& cell);
  int get();

  std::string_view rest_;
  char separator_;
  std::int64_t line_ = 1;
  std::size_t record_bytes_ = 0;
};

}  // namespace limber::tables
