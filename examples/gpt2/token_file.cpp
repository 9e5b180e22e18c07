#include "token_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <limber/base/error.hpp>
#include <system_error>

namespace gpt2 {
namespace {

static_assert(std::endian::native == std::endian::little);
constexpr std::int64_t kTokenBytes = sizeof(std::uint16_t);
constexpr std::int64_t kTokensCheckedAtOnce = 1 << 16;

}  // namespace

TokenFile::TokenFile(std::filesystem::path path, std::int64_t length, const Config& config)
    : path_(std::move(path)), length_(length) {
  if (length < 1 || length > config.n_positions) {
    throw limber::UsageError(
        fmt::format("--sequence-length is {}, but must be from 1 to the model's n_positions, {}",
                    length, config.n_positions));
  }
  if (std::error_code error; !std::filesystem::is_regular_file(path_, error)) {
    refuse(error ? error.message() : "it is not a regular file");
  }
  file_.open(path_, std::ios::binary);
  if (!file_) refuse(std::generic_category().message(errno));

  const auto bytes = static_cast<std::int64_t>(std::filesystem::file_size(path_));
  if (bytes % kTokenBytes != 0) refuse(fmt::format("it has {} bytes, but a token takes 2", bytes));
  tokens_ = bytes / kTokenBytes;
  if (tokens_ <= length) {
    refuse(fmt::format("it has {} tokens, but one sequence of --sequence-length {} needs {}",
                       tokens_, length, length + 1));
  }
  check_vocabulary(config.vocab_size);
}

Sequences TokenFile::fetch(std::span<const std::int64_t> indices) {
  const auto row = static_cast<std::size_t>(length_ + 1);
  Sequences batch{length_, std::vector<std::uint16_t>(indices.size() * row)};
  for (std::size_t i = 0; i < indices.size(); ++i) {
    read(indices[i] * length_, std::span(batch.tokens).subspan(i * row, row));
  }
  return batch;
}

void TokenFile::refuse(std::string_view why) const {
  throw limber::UsageError(fmt::format("cannot use the tokens in '{}': {}", path_.string(), why));
}

// On a GPU, such a token would end the job hours in, with an assertion that does not name it.
void TokenFile::check_vocabulary(std::int64_t vocab_size) {
  std::vector<std::uint16_t> piece;
  for (std::int64_t first = 0; first < tokens_; first += kTokensCheckedAtOnce) {
    piece.resize(std::min(kTokensCheckedAtOnce, tokens_ - first));
    read(first, piece);
    const auto unknown = std::ranges::find_if(piece, [&](int id) { return id >= vocab_size; });
    if (unknown == piece.end()) continue;
    refuse(fmt::format("token {} is {}, but must be below the model's vocab_size, {}",
                       first + (unknown - piece.begin()), *unknown, vocab_size));
  }
}

void TokenFile::read(std::int64_t first, std::span<std::uint16_t> tokens) {
  file_.seekg(first * kTokenBytes);
  if (!file_.read(reinterpret_cast<char*>(tokens.data()), std::ssize(tokens) * kTokenBytes)) {
    throw limber::Error(fmt::format("cannot read '{}' from token {}", path_.string(), first));
  }
}

}  // namespace gpt2
