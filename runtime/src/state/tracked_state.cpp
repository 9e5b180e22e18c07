#include "state/tracked_state.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <istream>
#include <ostream>

#include "limber/base/error.hpp"
#include "state/bulk_copy.hpp"

namespace limber {
namespace {

// Unlike std::stringstream, these two copy nothing beyond what passes through them.
class OverwritingBuffer : public std::streambuf {
 public:
  explicit OverwritingBuffer(std::string& bytes) : bytes_(bytes) {}

  [[nodiscard]] std::size_t written() const { return written_; }

 private:
  std::streamsize xsputn(const char* data, std::streamsize count) override {
    if (count <= 0) return 0;
    const std::size_t in_place = std::min<std::size_t>(count, bytes_.size() - written_);
    bulk_copy(bytes_.data() + written_, data, in_place);
    bytes_.append(data + in_place, count - in_place);
    written_ += count;
    return count;
  }
  int_type overflow(int_type byte) override {
    const char letter = traits_type::to_char_type(byte);
    if (byte != traits_type::eof()) xsputn(&letter, 1);
    return traits_type::not_eof(byte);
  }
  pos_type seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode /*mode*/) override {
    return offset == 0 && from == std::ios::cur ? static_cast<off_type>(written_) : -1;
  }

  std::string& bytes_;
  std::size_t written_ = 0;
};

class ViewingBuffer : public std::streambuf {
 public:
  explicit ViewingBuffer(std::string_view bytes) {
    char* begin = const_cast<char*>(bytes.data());  // never written through
    setg(begin, begin, begin + bytes.size());
  }

  /// What a reader that went straight through has left, whitespace apart.
  [[nodiscard]] std::size_t unread() const {
    const std::string_view rest(gptr(), egptr());
    return sought_ || rest.find_first_not_of(" \t\r\n") == std::string_view::npos ? 0 : rest.size();
  }

 private:
  pos_type seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode mode) override {
    if (offset == 0 && from == std::ios::cur) return gptr() - eback();
    const char* base = from == std::ios::beg ? eback() : from == std::ios::cur ? gptr() : egptr();
    return seekpos(base - eback() + offset, mode);
  }
  pos_type seekpos(pos_type position, std::ios::openmode /*mode*/) override {
    if (position < 0 || position > egptr() - eback()) return -1;
    setg(eback(), eback() + position, egptr());
    sought_ = true;
    return position;
  }

  bool sought_ = false;
};

}  // namespace

void TrackedState::write(std::string& bytes) const {
  OverwritingBuffer buffer(bytes);
  std::ostream out(&buffer);
  try {
    out.exceptions(std::ios::badbit | std::ios::failbit);
    save(out);
    bytes.resize(buffer.written());
  } catch (const std::exception& error) {
    throw Error(fmt::format("cannot save state \"{}\": {}", name, error.what()));
  }
}

void TrackedState::read(std::string_view bytes) const {
  ViewingBuffer buffer(bytes);
  std::istream in(&buffer);
  try {
    load(in);
    if (in.fail()) throw Error("it read past the end, or met something else than it expected");
    if (buffer.unread() > 0) throw Error(fmt::format("it left {} bytes unread", buffer.unread()));
  } catch (const std::exception& error) {
    throw Error(
        fmt::format("cannot load state \"{}\" from its {} saved bytes; has its type changed? {}",
                    name, bytes.size(), error.what()));
  }
}

}  // namespace limber
