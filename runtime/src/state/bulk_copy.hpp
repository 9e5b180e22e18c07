#pragma once

#include <cstddef>

namespace limber {

/// Like memcpy, for copies that will not be read soon. glibc's is up to four times slower on Zen 3
/// when `to` lies a few bytes further into its page than `from`, as it does after a length prefix.
void bulk_copy(char* to, const char* from, std::size_t size);

}  // namespace limber
