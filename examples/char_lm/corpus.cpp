#include "corpus.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <fstream>
#include <limber/base/error.hpp>
#include <map>
#include <string_view>
#include <system_error>

#include <fmt/format.h>

namespace char_lm {
namespace {

constexpr int kHeldOutEvery = 10;

// The bytes of the first character, or none if they are a control code or not shaped as UTF-8.
std::string_view first_character(std::string_view text) {
  const auto leading_ones = [](char byte) {
    return static_cast<std::size_t>(std::countl_one(static_cast<unsigned char>(byte)));
  };
  const auto length = leading_ones(text[0]);
  if (length == 0) {
    const bool printable = text[0] >= ' ' || text[0] == '\t' || text[0] == '\f';
    return text.substr(0, printable ? 1 : 0);
  }
  const auto character = text.substr(0, length);
  const auto continues = [&](char byte) { return leading_ones(byte) == 1; };
  const bool whole = length >= 2 && length <= 4 && character.size() == length &&
                     std::ranges::all_of(character.substr(1), continues);
  return whole ? character : "";
}

}  // namespace

std::int64_t count_tokens(std::span<const Line> lines) {
  std::int64_t tokens = 0;
  for (const Line& line : lines) tokens += std::ssize(line);
  return tokens;
}

std::vector<Line> Lines::fetch(std::span<const std::int64_t> indices) const {
  std::vector<Line> batch;
  batch.reserve(indices.size());
  for (const auto index : indices) batch.push_back(lines[static_cast<std::size_t>(index)]);
  return batch;
}

std::string Corpus::spell(const Line& line) const {
  std::string text;
  for (const int token : line) text += alphabet[static_cast<std::size_t>(token)];
  return text;
}

Corpus read_corpus(const std::filesystem::path& file) {
  const auto unfit = [&](const std::string& why) {
    return limber::UsageError(fmt::format("cannot train on '{}': {}", file.string(), why));
  };
  // Every rank reads the text, and reads it again at each restart, so a pipe will not do.
  if (std::error_code error; !std::filesystem::is_regular_file(file, error))
    throw unfit(error ? error.message() : "it is not a regular file");
  std::ifstream in(file);
  if (!in) throw unfit(std::generic_category().message(errno));

  Corpus corpus;
  corpus.alphabet = {""};  // kEndOfLine
  std::map<std::string, int> tokens;
  std::int64_t kept = 0;
  std::string text;
  for (std::int64_t number = 1; std::getline(in, text); ++number) {
    if (number == 1 && text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);  // a byte-order mark
    text.erase(text.find_last_not_of(" \t\f\r") + 1);
    if (text.empty()) continue;

    Line line;
    for (std::string_view rest = text; !rest.empty();) {
      const auto character = first_character(rest);
      if (character.empty()) {
        throw unfit(fmt::format("line {} has the byte {:#04x}, but must be text in UTF-8", number,
                                static_cast<unsigned char>(rest[0])));
      }
      const auto [entry, is_new] =
          tokens.try_emplace(std::string(character), static_cast<int>(corpus.alphabet.size()));
      if (is_new) corpus.alphabet.push_back(entry->first);
      line.push_back(entry->second);
      rest.remove_prefix(character.size());
    }
    line.push_back(kEndOfLine);
    Lines& part = ++kept % kHeldOutEvery == 0 ? corpus.held_out : corpus.train;
    part.lines.push_back(std::move(line));
  }
  if (in.bad()) throw unfit(std::generic_category().message(errno));
  if (kept < kHeldOutEvery) {
    throw unfit(fmt::format("it needs at least {} lines of text, to hold one out, but has {}",
                            kHeldOutEvery, kept));
  }
  return corpus;
}

}  // namespace char_lm
