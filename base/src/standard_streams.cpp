#include "limber/base/internal/standard_streams.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "limber/base/internal/check.hpp"

namespace limber {

void open_standard_streams() {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (::fcntl(stream, F_GETFD) < 0 && ::open("/dev/null", O_RDWR) < 0) {
      throw_system_error("open /dev/null");
    }
  }
}

}  // namespace limber
