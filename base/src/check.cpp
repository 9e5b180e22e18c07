#include "limber/base/internal/check.hpp"

#include <system_error>

#include "limber/base/internal/system_error.hpp"

namespace limber {

void throw_system_error(std::string_view action, int code) {
  throw SystemError(fmt::format("cannot {}: {}", action, std::generic_category().message(code)),
                    code);
}

}  // namespace limber
