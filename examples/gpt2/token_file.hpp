#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <span>
#include <vector>

#include "config.hpp"

namespace gpt2 {

/// Rows of `length + 1` tokens: each but the last is an input, and each but the first a target.
struct Sequences {
  std::int64_t length = 0;
  std::vector<std::uint16_t> tokens;
};

/// A Limber dataset over a file of little-endian uint16 tokens, which stays on disk. Sequence i is
/// tokens i * length to i * length + length, both included.
class TokenFile {
 public:
  /// Reads the file through once, and throws `limber::UsageError` if it does not suit the model.
  TokenFile(std::filesystem::path path, std::int64_t length, const Config& config);

  [[nodiscard]] std::int64_t size() const { return (tokens_ - 1) / length_; }
  [[nodiscard]] std::int64_t sequence_length() const { return length_; }
  [[nodiscard]] Sequences fetch(std::span<const std::int64_t> indices);

 private:
  [[noreturn]] void refuse(std::string_view why) const;
  void check_vocabulary(std::int64_t vocab_size);
  void read(std::int64_t first, std::span<std::uint16_t> tokens);

  std::filesystem::path path_;
  std::ifstream file_;
  std::int64_t length_;
  std::int64_t tokens_ = 0;
};

}  // namespace gpt2
