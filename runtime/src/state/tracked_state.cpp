#include "state/tracked_state.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <istream>
#include <ostream>

#include "limber/base/error.hpp"
#include "limber/base/internal/huge_pages.hpp"
#include "limber/checkpoint/internal/checksum.hpp"
#include "state/bulk_copy.hpp"

namespace limber {
namespace {

// Unlike std::stringstream, these two copy nothing beyond what passes through them.
class PassingBuffer : public std::streambuf {
 public:
  explicit PassingBuffer(const std::function<void(std::string_view)>& sink) : sink_(sink) {
    setp(gathered_.begin(), gathered_.end());
  }

  void pass_on(std::string_view bytes = {}) {
    const std::string_view gathered(pbase(), pptr());
    setp(gathered_.begin(), gathered_.end());
    passed_ += gathered.size() + bytes.size();
    sink_(gathered);
    if (!bytes.empty()) sink_(bytes);
  }
  [[nodiscard]] std::size_t written() const { return passed_ + (pptr() - pbase()); }

 private:
  std::streamsize xsputn(const char* data, std::streamsize count) override {
    if (count <= epptr() - pptr()) return std::streambuf::xsputn(data, count);
    pass_on({data, static_cast<std::size_t>(count)});
    return count;
  }
  int_type overflow(int_type byte) override {
    pass_on();
    return byte == traits_type::eof() ? traits_type::not_eof(byte)
                                      : sputc(traits_type::to_char_type(byte));
  }
  pos_type seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode /*mode*/) override {
    return offset == 0 && from == std::ios::cur ? static_cast<off_type>(written()) : -1;
  }

  const std::function<void(std::string_view)>& sink_;
  std::array<char, 16 << 10> gathered_;  // so that small writes do not each reach the sink
  std::size_t passed_ = 0;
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

void TrackedState::stream(const std::function<void(std::string_view)>& sink) const {
  PassingBuffer buffer(sink);
  std::ostream out(&buffer);
  try {
    out.exceptions(std::ios::badbit | std::ios::failbit);
    save(out);
    buffer.pass_on();
    size = buffer.written();
  } catch (const std::exception& error) {
    throw Error(fmt::format("cannot save state \"{}\": {}", name, error.what()));
  }
}

bool TrackedState::write_within(std::string& bytes, std::size_t room) const {
  if (bytes.capacity() < size) std::string().swap(bytes);  // growth would hold it twice
  bool fits = true;
  std::size_t written = 0;
  try {
    // It goes on past the room, to learn the size.
    stream([&](std::string_view part) {
      fits = fits && part.size() <= room - written;
      if (!fits) return;
      const std::string_view in_place = part.substr(0, bytes.size() - written);
      bulk_copy(bytes.data() + written, in_place.data(), in_place.size());
      if (bytes.empty()) reserve_in_huge_pages(bytes, std::min(size, room));
      bytes.append(part.substr(in_place.size()));
      written += part.size();
    });
  } catch (const Error&) {
    fits = false;
  }
  fits ? bytes.resize(written) : std::string().swap(bytes);
  return fits;
}

void TrackedState::write(std::string& bytes) const {
  if (write_within(bytes, bytes.max_size())) return;
  measure();  // throws the state's own error, if it was that
  throw Error(fmt::format("cannot copy the {} bytes of state \"{}\": out of memory", size, name));
}

std::uint64_t TrackedState::hash() const {
  Checksum checksum;
  try {
    stream([&](std::string_view part) { checksum.add(part); });
  } catch (const Error&) {
    return 0;
  }
  return checksum.value();
}

bool TrackedState::equals(std::string_view bytes) const {
  bool equal = true;
  try {
    stream([&](std::string_view part) {
      equal = equal && bytes.starts_with(part);
      if (equal) bytes.remove_prefix(part.size());
    });
  } catch (const Error&) {
    return false;
  }
  return equal && bytes.empty();
}

std::size_t TrackedState::measure() const {
  stream([](std::string_view /*part*/) {});
  return size;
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
