#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace char_lm {

/// Indices into the alphabet. The last is always `kEndOfLine`.
using Line = std::vector<int>;
inline constexpr int kEndOfLine = 0;

std::int64_t count_tokens(std::span<const Line> lines);

/// A Limber dataset whose samples are lines.
struct Lines {
  std::vector<Line> lines;

  [[nodiscard]] std::int64_t size() const { return std::ssize(lines); }
  [[nodiscard]] std::vector<Line> fetch(std::span<const std::int64_t> indices) const;
};

struct Corpus {
  std::vector<std::string> alphabet;  // each character in UTF-8, in order of first use
  Lines train;
  Lines held_out;  // every tenth line

  [[nodiscard]] std::string spell(const Line& line) const;
};

/// Reads the lines of a UTF-8 file that are not blank. Throws `limber::UsageError` if it is unfit.
Corpus read_corpus(const std::filesystem::path& file);

}  // namespace char_lm
