#include "state_registry.hpp"

#include <istream>
#include <ostream>

#include "limber/base/internal/check.hpp"
#include "names.hpp"

namespace limber {
namespace {

// Unlike std::stringstream, these two copy nothing beyond what passes through them.
class AppendingBuffer : public std::streambuf {
 public:
  explicit AppendingBuffer(std::string& bytes) : bytes_(bytes) {}

 private:
  std::streamsize xsputn(const char* data, std::streamsize count) override {
    bytes_.append(data, count);
    return count;
  }
  int_type overflow(int_type byte) override {
    if (byte != traits_type::eof()) bytes_.push_back(traits_type::to_char_type(byte));
    return traits_type::not_eof(byte);
  }
  pos_type seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode /*mode*/) override {
    return offset == 0 && from == std::ios::cur ? std::ssize(bytes_) : -1;
  }

  std::string& bytes_;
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
  bytes.clear();
  AppendingBuffer buffer(bytes);
  std::ostream out(&buffer);
  try {
    out.exceptions(std::ios::badbit | std::ios::failbit);
    save(out);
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

void StateRegistry::resume_from(StateBytes saved) {
  unclaimed_ = std::move(saved);
  catching_up_ = true;
}

std::string StateRegistry::add(const std::shared_ptr<TrackedState>& state) {
  const std::string& name = state->name;
  const std::string shown = fmt::format("\"{}\"", name);
  require_plain_name("a state's name", name);
  require(!name.starts_with("limber."), "a state's name", shown, "not begin with \"limber.\"");
  const auto earlier = states_.find(name);
  require(earlier == states_.end() || earlier->second.expired(), "a state's name", shown,
          "differ from those of the states tracked already");

  std::string bytes;
  const std::string tag = fmt::format("job.track(\"{}\")", name);
  if (const auto saved = unclaimed_.find(name); saved != unclaimed_.end()) {
    plane_.barrier(tag);
    state->read(saved->second);
    bytes = std::move(unclaimed_.extract(saved).mapped());
    state->restored = true;
  } else if (catching_up_ && earlier == states_.end() && !state->options.optional) {
    throw UsageError(fmt::format(
        "the checkpoint has no state \"{}\"; if it is new, track it with {{.optional = true}} "
        "(a state is saved only while its handle lives)",
        name));
  } else {
    if (plane_.rank() == 0) state->write(bytes);
    bytes = plane_.broadcast(tag, std::move(bytes));
    if (plane_.rank() != 0) state->read(bytes);
  }
  if (state->options.rollback) {
    state->rollback_copy = bytes;
    any_rollback_ = true;
  }
  states_[name] = state;
  return bytes;
}

void StateRegistry::write_all(StateBytes& states) const {
  StateBytes reusable = std::exchange(states, {});
  // What the trainer has not asked for yet, it may still ask for.
  for (const auto& [name, bytes] : unclaimed_) {
    (states[name] = std::move(reusable[name])).assign(bytes);
  }
  for (const auto& [name, handle] : states_) {
    if (const auto state = handle.lock()) state->write(states[name] = std::move(reusable[name]));
  }
}

void StateRegistry::copy_for_rollback() {
  if (!any_rollback_) return;
  for (const auto& [name, handle] : states_) {
    const auto state = handle.lock();
    if (state && state->options.rollback) state->write(state->rollback_copy);
  }
}

void StateRegistry::roll_back() {
  for (const auto& [name, handle] : states_) {
    const auto state = handle.lock();
    if (state && state->options.rollback) state->read(state->rollback_copy);
  }
}

}  // namespace limber
