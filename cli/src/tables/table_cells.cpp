#include "table_cells.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace limber::tables {
namespace {

constexpr auto kNowhere = std::string_view::npos;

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

}  // namespace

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
    for (char ascii = '('; ascii <= '9'; ++ascii) {  // the full-width signs, marks and digits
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

bool is_listed(std::string_view word, std::string_view list) {
  return list.find(fmt::format(" {} ", word)) != kNowhere;
}

std::vector<std::string> words_of(std::string_view cell) {
  std::vector<std::string> words;
  bool open = false;
  for (std::size_t i = 0; i < cell.size(); ++i) {
    const std::string letter = letters_of(cell.substr(i, 1));
    const bool hump = open && cell[i] >= 'A' && cell[i] <= 'Z' && cell[i - 1] >= 'a';
    if (!letter.empty() && (!open || hump)) words.emplace_back();
    open = !letter.empty();
    if (open) words.back() += letter;
  }
  return words;
}

bool has_word(std::string_view cell, std::string_view list) {
  return std::ranges::any_of(words_of(cell),
                             [&](const auto& word) { return is_listed(word, list); });
}

bool remove_ending(std::string_view& letters, std::initializer_list<std::string_view> endings) {
  const auto* const found =
      std::ranges::find_if(endings, [&](auto ending) { return letters.ends_with(ending); });
  if (found != endings.end()) letters.remove_suffix(found->size());
  return found != endings.end();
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

std::string listed(const std::vector<std::string>& cells) {
  constexpr std::size_t kMostListed = 8;
  std::vector<std::string> shown;
  for (std::size_t i = 0; i < std::min(cells.size(), kMostListed); ++i) {
    shown.push_back(tables::quoted(cells[i]));
  }
  return fmt::format("{}{}", fmt::join(shown, ", "), cells.size() > kMostListed ? ", ..." : "");
}

}  // namespace limber::tables
