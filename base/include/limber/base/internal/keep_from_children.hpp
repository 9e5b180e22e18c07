#pragma once

namespace limber {

/// No child of this process gets `fd`, whether or not it calls exec, so a connection or a lock
/// ends when this process does. In a fork the number leads to /dev/null. Closing `fd` undoes it.
void keep_from_children(int fd);

}  // namespace limber
