#include "limber/base/internal/keep_from_children.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace limber {
namespace {

// Linux has no close-on-fork flag, so the signal for asynchronous I/O, which these files never use,
// serves as one. Unlike an entry in a list it ends with the file, also when a library closes that.
constexpr int kMark = SIGWINCH;

std::atomic<int> highest_marked = -1;

// The numbers stay taken, or their owners' destructors could close the child's own files.
void drop_marked() {
  const int nothing = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int fd = highest_marked.exchange(-1); fd >= 0; --fd) {
    if (::fcntl(fd, F_GETSIG) == kMark && ::dup3(nothing, fd, O_CLOEXEC) < 0) ::close(fd);
  }
  ::close(nothing);
}

}  // namespace

void keep_from_children(int fd) {
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, drop_marked);
  for (int seen = highest_marked; seen < fd && !highest_marked.compare_exchange_weak(seen, fd);) {
  }
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  ::fcntl(fd, F_SETSIG, kMark);
}

}  // namespace limber
