#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace limber::tables {

inline constexpr std::string_view kDigits = "0123456789";

/// Trims a cell, and replaces typographic blanks and signs and a spreadsheet's text markers.
void tidy(std::string& cell);

/// A cell's letters and digits, in lower case.
std::string letters_of(std::string_view cell);

/// Whether a list such as " one two " holds a word.
bool is_listed(std::string_view word, std::string_view list);

/// A cell's words, as letters_of gives them. "gpuType" has two.
std::vector<std::string> words_of(std::string_view cell);

/// Whether such a list holds any of a cell's words.
bool has_word(std::string_view cell, std::string_view list);

/// Removes the first of `endings` that the letters have, and tells whether there was one.
bool remove_ending(std::string_view& letters, std::initializer_list<std::string_view> endings);

/// Whether a cell is empty, or says that it has no value.
bool is_missing(std::string_view cell);

/// The start of a cell in quotes, made safe for a terminal.
std::string quoted(std::string_view cell);

/// The first few cells, each quoted.
std::string listed(const std::vector<std::string>& cells);

}  // namespace limber::tables
