#include "table_records.hpp"

#include <algorithm>
#include <string_view>

#include "limber/base/internal/check.hpp"
#include "timing_table.hpp"

namespace limber::tables {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kChunkBytes = std::size_t{1} << 18;  // a whole number of any code unit
constexpr std::size_t kMaxRecordBytes = std::size_t{1} << 20;

void check_size(std::int64_t bytes) {
  if (bytes <= kMaxTableBytes) return;
  throw UsageError(
      fmt::format("the table is larger than the limit of {} MiB", kMaxTableBytes >> 20));
}

void refuse_other_formats(std::string_view bytes) {
  for (const auto& [magic, kind] :
       {std::pair{"PK\3\4"sv, "a workbook or zip archive"},
        std::pair{"\xd0\xcf\x11\xe0"sv, "a workbook"},
        std::pair{"\x1f\x8b"sv, "compressed with gzip"}, std::pair{"{"sv, "JSON"},
        std::pair{"[{"sv, "JSON"}, std::pair{"[\n"sv, "JSON"},
        std::pair{"PAR1\x15"sv, "a Parquet file"}}) {
    if (bytes.starts_with(magic)) {
      throw UsageError(fmt::format("this is {}, but must be a plain CSV or TSV file", kind));
    }
  }
}

void append_utf8(std::string& text, std::uint32_t code) {
  if (code > 0xffff || (code >= 0xd800 && code < 0xe000)) code = 0xfffd;  // never part of a number
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  if (code < 0x800) {
    text += static_cast<char>(0xc0 | code >> 6);
  } else {
    text += static_cast<char>(0xe0 | code >> 12);
    text += static_cast<char>(0x80 | (code >> 6 & 0x3f));
  }
  text += static_cast<char>(0x80 | (code & 0x3f));
}

bool is_blank(int byte) {
  return byte == ' ' || byte == '\t';
}

}  // namespace

TextSource::TextSource(std::istream& input) : input_(&input) {
  // A file that is too large is refused unread. A pipe has no size, and is counted as it comes.
  std::streambuf& buffer = *input.rdbuf();
  if (const std::streamoff start = buffer.pubseekoff(0, std::ios::cur, std::ios::in); start >= 0) {
    check_size(buffer.pubseekoff(0, std::ios::end, std::ios::in) - start);
    buffer.pubseekpos(start, std::ios::in);
  }
  std::string bytes = read_bytes();
  refuse_other_formats(bytes);
  detect_encoding(bytes);
  decode(std::move(bytes));
}

TextSource TextSource::preview() const {
  TextSource copy = *this;
  if (input_ != nullptr && !input_->eof()) copy.text_.resize(text_.find_last_of("\r\n") + 1);
  copy.input_ = nullptr;
  return copy;
}

std::string TextSource::read_bytes() {
  std::string bytes(kChunkBytes, '\0');
  input_->read(bytes.data(), std::ssize(bytes));
  if (input_->bad()) throw Error("the table could not be read to its end");
  bytes.resize(input_->gcount());
  check_size(bytes_read_ += input_->gcount());
  return bytes;
}

void TextSource::detect_encoding(std::string& bytes) {
  struct Encoding {
    std::string_view mark;
    std::size_t unit_bytes;
    bool big_endian;
  };
  for (const Encoding& encoding :
       {Encoding{"\xff\xfe\0\0"sv, 4, false}, Encoding{"\0\0\xfe\xff"sv, 4, true},
        Encoding{"\xff\xfe"sv, 2, false}, Encoding{"\xfe\xff"sv, 2, true},
        Encoding{"\xef\xbb\xbf"sv, 1, false}}) {
    if (!bytes.starts_with(encoding.mark)) continue;
    bytes.erase(0, encoding.mark.size());
    unit_bytes_ = encoding.unit_bytes;
    big_endian_ = encoding.big_endian;
    return;
  }
  // Unmarked UTF-16 shows in the zero half of each ASCII character.
  const std::size_t sample = std::min<std::size_t>(bytes.size(), 1024);
  std::size_t zeros[2] = {};
  for (std::size_t i = 0; i < sample; ++i) zeros[i % 2] += bytes[i] == 0 ? 1 : 0;
  if (4 * std::max(zeros[0], zeros[1]) > sample) {
    unit_bytes_ = 2;
    big_endian_ = zeros[0] > zeros[1];
  }
}

void TextSource::decode(std::string bytes) {
  position_ = 0;
  if (unit_bytes_ == 1) {
    text_ = std::move(bytes);
    return;
  }
  text_.clear();
  for (std::size_t start = 0; start + unit_bytes_ <= bytes.size(); start += unit_bytes_) {
    std::uint32_t code = 0;
    for (std::size_t i = 0; i < unit_bytes_; ++i) {
      const char byte = bytes[start + (big_endian_ ? i : unit_bytes_ - 1 - i)];
      code = code << 8 | static_cast<unsigned char>(byte);
    }
    append_utf8(text_, code);
  }
}

bool TextSource::refill() {
  if (input_ == nullptr || input_->eof()) return false;
  decode(read_bytes());
  return !text_.empty();
}

// The next byte, with every kind of line ending as one '\n'.
int RecordReader::get() {
  int byte = source_.get();
  if (byte == '\r') {
    if (source_.peek() == '\n') source_.get();
    byte = '\n';
  }
  if (byte == '\n') ++line_;
  ++record_bytes_;
  return byte;
}

bool RecordReader::read_quoted(std::string& cell) {
  cell.clear();
  for (int byte = get(); byte != TextSource::kEnd && record_bytes_ <= kMaxRecordBytes;
       byte = get()) {
    if (byte == '"') {
      if (source_.peek() != '"') return true;
      get();
    }
    cell += static_cast<char>(byte);
  }
  return false;
}

bool RecordReader::next(Record& record) {
  if (source_.peek() == TextSource::kEnd) return false;
  record.cells.assign(1, {});
  record.line = line_;
  record.open_quote = false;
  record_bytes_ = 0;
  bool cell_begun = false;
  for (int byte = get(); byte != '\n' && byte != TextSource::kEnd; byte = get()) {
    if (record_bytes_ > kMaxRecordBytes) {
      throw UsageError(fmt::format("line {} is longer than the limit of 1 MiB", record.line));
    }
    if (separator_ == ' ' ? is_blank(byte) && cell_begun : byte == separator_) {
      record.cells.emplace_back();
      cell_begun = false;
    } else if (byte == '"' && !cell_begun) {
      cell_begun = true;
      record.open_quote = !read_quoted(record.cells.back());
      if (record.open_quote) break;
    } else if (cell_begun || !is_blank(byte)) {
      cell_begun = true;
      record.cells.back() += static_cast<char>(byte);
    }
  }
  return true;
}

}  // namespace limber::tables
