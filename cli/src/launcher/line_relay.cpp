#include "line_relay.hpp"

#include <utility>

namespace limber::cli {

LineRelay::LineRelay(OutputStream& output, Options options)
    : output_(&output), options_(std::move(options)), source_(output.add_source()) {}

void LineRelay::feed(std::string_view bytes) {
  while (!bytes.empty()) {
    std::size_t end = options_.progress ? bytes.find_first_of("\r\n") : bytes.find('\n');
    if (end == std::string_view::npos) {
      pending_ += bytes;
      if (pending_.size() >= kMaxLine) pass_pending();
      return;
    }
    if (bytes.substr(end, 2) == "\r\n") ++end;
    pending_ += bytes.substr(0, end + 1);
    bytes.remove_prefix(end + 1);
    if (pending_.back() == '\r') {
      output_->show_progress(std::exchange(pending_, {}));
    } else {
      pass_pending();
    }
  }
}

void LineRelay::finish() {
  if (pending_.empty()) return;
  if (!options_.mark.empty()) pending_ += '\n';
  pass_pending();
}

void LineRelay::pass_pending() {
  output_->write(source_, options_.mark, pending_);
  pending_.clear();
}

}  // namespace limber::cli
