#include "table_cells.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace limber::tables {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr auto kNowhere = std::string_view::npos;

// Each column's own name, then its other spellings as letters_of gives them, less any prefix.
constexpr std::array<std::pair<std::string_view, std::string_view>, kNumColumns> kColumns{{
    {"num_nodes", " nodes node nodecount hosts machines "},
    {"num_replicas",
     " replicas replica replicacount gpus gpucount totalgpus workers ranks "
     "worldsize "},
    {"placement", " placement placements "},
    {"local_bsz",
     " localbsz localbs localbatch localbatchsize atomicbsz microbatch microbatchsize "
     "batchperreplica batchsizeperreplica perreplicabatchsize batchpergpu "
     "batchsizepergpu pergpubatchsize perdevicebatchsize "},
    {"steps", " steps stepcount count "},
    {"accum_count", " accumcount "},
    {"optim_count", " optimcount "},
    {"step_time", " steptime timeperstep stepduration iterationtime itertime "},
    {"sync_time", " synctime syncduration synchronizationtime synchronisationtime "},
    {"accum_step_time", " accumsteptime "},
    {"optim_step_time", " optimsteptime "},
    {"optim_sync_time", " optimsynctime "},
    {"optim_update_time", " optimupdatetime "},
    {"data_wait_time", " datawaittime "},
    {"accum_step_time_sqr", " accumsteptimesqr "},
    {"optim_step_time_sqr", " optimsteptimesqr "},
}};

constexpr std::array<std::pair<Unit, std::string_view>, 5> kUnits{{
    {{0}, " s sec secs second seconds "},
    {{-3}, " ms msec msecs millis millisecond milliseconds "},
    {{-6}, " us usec usecs micros microsecond microseconds "},
    {{-9}, " ns nsec nanos nanosecond nanoseconds "},
    {{0, 60}, " mins minute minutes "},  // "min" could as well be a minimum
}};

bool is_listed(std::string_view word, std::string_view list) {
  return list.find(fmt::format(" {} ", word)) != kNowhere;
}

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  if (text.find(from) == kNowhere) return;
  std::string result;
  std::size_t start = 0;
  for (std::size_t found; (found = text.find(from, start)) != kNowhere;
       start = found + from.size()) {
    result.append(text, start, found - start).append(to);
  }
  text = result.append(text, start);
}

bool is_ascii(std::string_view text) {
  return std::ranges::none_of(text, [](unsigned char byte) { return byte >= 0x80; });
}

std::optional<Column> column_spelled(std::string_view letters) {
  for (const std::string_view prefix :
       {"", "num", "numberof", "noof", "of", "n", "mean", "avg", "average"}) {
    if (!letters.starts_with(prefix)) continue;
    for (int column = 0; column < kNumColumns; ++column) {
      if (is_listed(letters.substr(prefix.size()), kColumns[column].second)) {
        return static_cast<Column>(column);
      }
    }
  }
  return std::nullopt;
}

std::string_view unsigned_part(std::string_view cell) {
  return cell.substr(cell.starts_with('-') || cell.starts_with('+') ? 1 : 0);
}

}  // namespace

std::string_view column_name(Column column) {
  return kColumns[column].first;
}

std::optional<Heading> parse_heading(std::string_view cell) {
  const std::string letters = letters_of(cell);
  if (letters.size() > 48) return std::nullopt;
  if (const auto column = column_spelled(letters)) return Heading{*column};
  for (std::size_t split = 1; split < letters.size(); ++split) {
    std::string_view suffix = std::string_view(letters).substr(split);
    if (suffix.starts_with("in")) suffix.remove_prefix(2);
    const auto unit = parse_unit(suffix);
    if (!unit && suffix != "samples") continue;
    const std::string name = letters.substr(0, split);
    auto column = column_spelled(name);
    if (!column && unit && (name == "step" || name == "sync"))
      column = column_spelled(name + "time");
    if (column && (unit ? *column >= kStepTime : *column == kLocalBatch)) {
      return Heading{*column, unit};
    }
  }
  return std::nullopt;
}

std::optional<Unit> parse_unit(std::string_view cell) {
  const std::string letters = letters_of(cell);
  for (const auto& [unit, spellings] : kUnits) {
    if (is_listed(letters, spellings)) return unit;
  }
  return std::nullopt;
}

void tidy(std::string& cell) {
  if (!is_ascii(cell)) {
    for (const auto& [from, to] : {std::pair{"\u00a0", " "},
                                   {"\u202f", " "},
                                   {"\u2009", " "},
                                   {"\u3000", " "},
                                   {"\ufeff", ""},
                                   {"\u200b", ""},
                                   {"\u2212", "-"},
                                   {"\u2013", "-"},
                                   {"\u2014", "-"},
                                   {"\u2019", "'"},
                                   {"\u00b5", "u"},
                                   {"\u03bc", "u"}}) {
      replace_all(cell, from, to);
    }
    for (char ascii = '+'; ascii <= '9'; ++ascii) {  // the full-width signs, marks and digits
      replace_all(cell, std::string{'\xef', '\xbc', static_cast<char>(ascii + 0x60)}, {&ascii, 1});
    }
    // Latin-1's no-break space and micro sign, where they are not the tail of a UTF-8 character.
    for (std::size_t i = 0; i < cell.size(); ++i) {
      if (i > 0 && static_cast<unsigned char>(cell[i - 1]) >= 0x80) continue;
      if (cell[i] == '\xa0') cell[i] = ' ';
      if (cell[i] == '\xb5') cell[i] = 'u';
    }
  }
  constexpr std::string_view kPadding = " \t\n\x1a'";  // 0x1a ends old DOS files
  cell.erase(cell.find_last_not_of(kPadding) + 1);
  cell.erase(0, cell.find_first_not_of(kPadding));
  if (cell.size() > 2 && cell.starts_with("=\"") && cell.ends_with('"')) {
    cell = cell.substr(2, cell.size() - 3);
  }
}

std::string letters_of(std::string_view cell) {
  std::string letters;
  for (const char byte : cell) {
    if (byte >= 'A' && byte <= 'Z') letters += static_cast<char>(byte - 'A' + 'a');
    // Other scripts and the percent sign stay, so that a unit unknown here is not overlooked.
    const bool kept = (byte >= 'a' && byte <= 'z') || (byte >= '0' && byte <= '9') || byte == '%' ||
                      static_cast<unsigned char>(byte) >= 0x80;
    if (kept) letters += byte;
  }
  return letters;
}

bool is_missing(std::string_view cell) {
  if (cell.find_first_of(kDigits) != kNowhere) return false;
  const std::string letters = letters_of(cell);
  return letters.empty() || is_listed(letters, " na nan null none nil ");
}

std::string quoted(std::string_view cell) {
  constexpr std::size_t kLongest = 40;
  std::string text = "\"";
  for (const unsigned char byte : cell.substr(0, kLongest)) {
    const bool plain = byte >= ' ' && byte < 0x7f;
    text += plain ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return text + (cell.size() > kLongest ? "...\"" : "\"");
}

std::optional<std::string> ungrouped(std::string_view whole) {
  const std::size_t first = whole.find_first_not_of(kDigits);
  if (first == kNowhere) return std::string(whole);
  const char mark = whole[first];
  const bool starts_well = first >= 1 && first <= 3 && whole[0] != '0';
  if (!starts_well || std::string_view(".,' _").find(mark) == kNowhere) return std::nullopt;
  std::string digits(whole.substr(0, first));
  for (whole.remove_prefix(first); !whole.empty(); whole.remove_prefix(4)) {
    const std::size_t next = std::min(whole.find_first_not_of(kDigits, 1), whole.size());
    if (whole[0] != mark || next != 4) return std::nullopt;
    digits += whole.substr(1, 3);
  }
  return digits;
}

bool is_ambiguous(std::string_view cell) {
  const std::string_view number = unsigned_part(cell);
  const std::size_t mark = number.find_first_not_of(kDigits);
  return mark >= 1 && mark <= 3 && number.size() == mark + 4 && number[0] != '0' &&
         (number[mark] == '.' || number[mark] == ',') &&
         number.find_first_not_of(kDigits, mark + 1) == kNowhere;
}

char proven_decimal_mark(std::string_view cell) {
  const std::size_t last = cell.find_last_of(".,");
  if (last == kNowhere || is_ambiguous(cell)) return 0;
  const bool repeated = cell.find(cell[last]) != last;  // only a thousands mark comes twice
  return (cell[last] == '.') != repeated ? '.' : ',';
}

std::optional<double> parse_number(std::string_view cell, char decimal_mark, int exponent) {
  if (const char proven = proven_decimal_mark(cell)) decimal_mark = proven;
  std::string_view number = unsigned_part(cell);
  if (const std::size_t e = number.find_first_of("eE"); e != kNowhere) {
    const std::string_view power = unsigned_part(number.substr(e + 1));
    unsigned short written = 0;
    const auto [end, error] = std::from_chars(power.begin(), power.end(), written);
    if (error != std::errc() || end != power.end()) return std::nullopt;
    exponent += number[e + 1] == '-' ? -written : written;
    number = number.substr(0, e);
  }
  const std::size_t mark = std::min(number.find(decimal_mark), number.size());
  std::optional<std::string> text = ungrouped(number.substr(0, mark));
  if (!text) return std::nullopt;
  if (mark < number.size()) text->append(".").append(number.substr(mark + 1));
  // Scaling by the exponent, not by a product, gives 24.8 ms exactly the value of 0.0248 s.
  if (exponent != 0) text->append("e").append(std::to_string(exponent));

  double value = 0;
  const char* const text_end = text->data() + text->size();
  const auto [end, error] = std::from_chars(text->data(), text_end, value);
  if (error != std::errc() || end != text_end) return std::nullopt;
  return cell.starts_with('-') ? -value : value;
}

}  // namespace limber::tables
