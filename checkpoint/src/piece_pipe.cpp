#include "piece_pipe.hpp"

#include "limber/base/error.hpp"

namespace limber {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{256} << 10;
constexpr std::size_t kPipeBytes = 16 * kPieceBytes;

}  // namespace

void PiecePipe::put(const std::string& name, std::string_view bytes, Patience& patience) {
  do {
    StatePiece piece{name, std::string(bytes.substr(0, kPieceBytes))};
    bytes.remove_prefix(piece.bytes.size());
    std::unique_lock lock(mutex_);
    if (!patience.wait(changed_, lock, [this] { return abandoned_ || bytes_ < kPipeBytes; })) {
      abandoned_ = true;
    }
    changed_.notify_all();
    if (abandoned_) return;
    bytes_ += piece.bytes.size();
    pieces_.push_back(std::move(piece));
  } while (!bytes.empty());
}

void PiecePipe::finish() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
  changed_.notify_all();
}

void PiecePipe::abandon() {
  const std::scoped_lock lock(mutex_);
  abandoned_ = true;
  changed_.notify_all();
}

std::optional<StatePiece> PiecePipe::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return abandoned_ || finished_ || !pieces_.empty(); });
  if (abandoned_) throw Error("the save was given up");
  if (pieces_.empty()) return std::nullopt;
  StatePiece piece = std::move(pieces_.front());
  pieces_.pop_front();
  bytes_ -= piece.bytes.size();
  changed_.notify_all();
  return piece;
}

}  // namespace limber
