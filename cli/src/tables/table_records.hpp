#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <vector>

namespace limber::tables {

/// A stream's text in pieces, with UTF-16 and UTF-32 turned into UTF-8. Other encodings pass as
/// they are, since they agree on all that a table of numbers needs.
class TextSource {
 public:
  explicit TextSource(std::istream& input);

  /// A source of only the text that is buffered now, for looking ahead.
  [[nodiscard]] TextSource preview() const;

  static constexpr int kEnd = -1;
  int peek() {
    return position_ < text_.size() || refill() ? static_cast<unsigned char>(text_[position_])
                                                : kEnd;
  }
  int get() {
    const int byte = peek();
    if (byte != kEnd) ++position_;
    return byte;
  }

 private:
  std::string read_bytes();
  void detect_encoding(std::string& bytes);
  void decode(std::string bytes);
  bool refill();

  std::istream* input_;
  std::int64_t bytes_read_ = 0;
  std::size_t unit_bytes_ = 1;
  bool big_endian_ = false;
  std::string text_;
  std::size_t position_ = 0;
};

struct Record {
  std::vector<std::string> cells;
  std::int64_t line = 0;    ///< Where it starts, from 1.
  bool open_quote = false;  ///< The text ended, or passed the limit, inside quotes.
};

/// Splits text by the rules of RFC 4180, with any line ending. A space as the separator stands for
/// any run of blanks.
class RecordReader {
 public:
  RecordReader(TextSource source, char separator)
      : source_(std::move(source)), separator_(separator) {}

  /// Reads the next record, or returns false at the end of the text.
  bool next(Record& record);

 private:
  bool read_quoted(std::string& cell);
  int get();

  TextSource source_;
  char separator_;
  std::int64_t line_ = 1;
  std::size_t record_bytes_ = 0;
};

}  // namespace limber::tables
