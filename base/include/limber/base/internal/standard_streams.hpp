#pragma once

namespace limber {

/// Points closed standard streams at /dev/null. Otherwise the next file, pipe or socket would take
/// a closed stream's number, and get its output.
void open_standard_streams();

}  // namespace limber
