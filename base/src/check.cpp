#include "limber/base/internal/check.hpp"

#include <system_error>

namespace limber {

void throw_system_error(std::string_view action, int code) {
  throw Error(fmt::format("cannot {}: {}", action, std::generic_category().message(code)));
}

}  // namespace limber
