#include "stop_order.hpp"

#include <fcntl.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/fresh_look.hpp"

namespace limber::checkpoint {
namespace {

constexpr const char* kOrderFile = "order";
constexpr std::string_view kGoOn = "work\n";
constexpr std::string_view kStop = "stop\n";

}  // namespace

void create_stop_order(const Path& folder, bool given) {
  replace_file(folder / kOrderFile, given ? kStop : kGoOn, {.durable = false});
}

void give_stop_order(const Path& folder) {
  const Path path = folder / kOrderFile;
  Descriptor file(open_afresh(path, O_WRONLY));
  if (file && ::write(file.get(), kStop.data(), kStop.size()) == std::ssize(kStop) &&
      ::close(file.release()) == 0) {
    return;
  }
  if (errno != ENOENT && errno != ESTALE) throw_system_error("write " + path.string());
}

bool has_stop_order(const Path& folder) {
  try {
    return read_small_file(folder / kOrderFile, kStop.size()) == kStop;
  } catch (const Error&) {
    return false;  // Every reader looks again.
  }
}

}  // namespace limber::checkpoint
