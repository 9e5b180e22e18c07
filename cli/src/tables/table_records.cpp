#include "table_records.hpp"

#include <iconv.h>

#include <algorithm>
#include <array>

#include "limber/base/internal/check.hpp"
#include "timing_table.hpp"

namespace limber::tables {
namespace {

using namespace std::string_view_literals;

constexpr int kEnd = -1;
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

std::string read_bytes(std::istream& input) {
  std::string bytes;
  // A file that is too large is refused unread. A pipe has no size, and is counted as it comes.
  std::streambuf& buffer = *input.rdbuf();
  if (const std::streamoff start = buffer.pubseekoff(0, std::ios::cur, std::ios::in); start >= 0) {
    const std::streamoff size = buffer.pubseekoff(0, std::ios::end, std::ios::in) - start;
    check_size(size);
    bytes.reserve(std::max<std::streamoff>(size, 0));
    buffer.pubseekpos(start, std::ios::in);
  }
  for (std::array<char, 1 << 16> piece{}; input;) {
    input.read(piece.data(), piece.size());
    check_size(std::ssize(bytes) + input.gcount());
    bytes.append(piece.data(), input.gcount());
  }
  if (input.bad()) throw Error("the table could not be read to its end");
  return bytes;
}

struct Encoding {
  const char* name;  // as iconv knows it
  std::size_t unit_bytes;
  std::string_view mark;
};

Encoding encoding_of(std::string_view bytes) {
  for (const Encoding& marked :
       {Encoding{"UTF-32LE", 4, "\xff\xfe\0\0"sv}, Encoding{"UTF-32BE", 4, "\0\0\xfe\xff"sv},
        Encoding{"UTF-16LE", 2, "\xff\xfe"}, Encoding{"UTF-16BE", 2, "\xfe\xff"},
        Encoding{"UTF-8", 1, "\xef\xbb\xbf"}}) {
    if (bytes.starts_with(marked.mark)) return marked;
  }
  // Unmarked UTF-16 shows in the zero half of each ASCII character.
  const std::size_t sample = std::min<std::size_t>(bytes.size(), 1024);
  std::size_t zeros[2] = {};
  for (std::size_t i = 0; i < sample; ++i) zeros[i % 2] += bytes[i] == 0 ? 1 : 0;
  if (4 * std::max(zeros[0], zeros[1]) <= sample) return {"UTF-8", 1};
  return {zeros[0] > zeros[1] ? "UTF-16BE" : "UTF-16LE", 2};
}

// A unit that is no character becomes U+FFFD, since to drop it could join two numbers into one.
std::string to_utf8(std::string bytes, const Encoding& encoding) {
  constexpr std::string_view kReplacement = "\ufffd";
  std::string text(bytes.size() / encoding.unit_bytes * (encoding.unit_bytes + 1), '\0');
  const iconv_t converter = ::iconv_open("UTF-8", encoding.name);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw_system_error(fmt::format("convert from {}", encoding.name));
  }
  char* in = bytes.data();
  char* out = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  while (::iconv(converter, &in, &unread, &out, &room) != 0 && unread >= encoding.unit_bytes) {
    in += encoding.unit_bytes;
    unread -= encoding.unit_bytes;
    out += kReplacement.copy(out, room);
    room -= kReplacement.size();
  }
  ::iconv_close(converter);
  text.resize(text.size() - room);
  return text;
}

bool is_blank(int byte) {
  return byte == ' ' || byte == '\t';
}

}  // namespace

std::string read_text(std::istream& input) {
  std::string bytes = read_bytes(input);
  refuse_other_formats(bytes);
  const Encoding encoding = encoding_of(bytes);
  bytes.erase(0, encoding.mark.size());
  if (encoding.unit_bytes == 1) return bytes;
  return to_utf8(std::move(bytes), encoding);
}

// The next byte, with every kind of line ending as one '\n'.
int RecordReader::get() {
  ++record_bytes_;
  if (rest_.empty()) return kEnd;
  const unsigned char byte = rest_.front();
  rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : 1);
  if (byte != '\r' && byte != '\n') return byte;
  ++line_;
  return '\n';
}

bool RecordReader::read_quoted(std::string& cell) {
  cell.clear();
  for (int byte = get(); byte != kEnd && record_bytes_ <= kMaxRecordBytes; byte = get()) {
    if (byte == '"') {
      if (!rest_.starts_with('"')) return true;
      get();
    }
    cell += static_cast<char>(byte);
  }
  return false;
}

bool RecordReader::next(Record& record) {
  if (rest_.empty()) return false;
  record.cells.assign(1, {});
  record.line = line_;
  record.open_quote = false;
  record_bytes_ = 0;
  bool cell_begun = false;
  for (int byte = get(); byte != '\n' && byte != kEnd; byte = get()) {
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
