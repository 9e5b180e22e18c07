#include "table_numbers.hpp"

#include <algorithm>
#include <charconv>

#include "table_cells.hpp"

namespace limber::tables {
namespace {

constexpr auto kNowhere = std::string_view::npos;

std::string_view unsigned_part(std::string_view cell) {
  return cell.substr(cell.starts_with('-') || cell.starts_with('+') ? 1 : 0);
}

}  // namespace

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
