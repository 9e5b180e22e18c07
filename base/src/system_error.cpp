#include "limber/base/internal/system_error.hpp"

#include <algorithm>
#include <array>
#include <cerrno>

namespace limber {

bool is_out_of_space(const Error& error) {
  const auto* system = dynamic_cast<const SystemError*>(&error);
  return system != nullptr && (system->code() == ENOSPC || system->code() == EDQUOT);
}

bool is_storage_failure(const Error& error) {
  constexpr std::array kAnswers = {ENOENT, ENOTDIR, EISDIR, ELOOP, ENAMETOOLONG, ENXIO};
  const auto* system = dynamic_cast<const SystemError*>(&error);
  return system != nullptr && std::ranges::count(kAnswers, system->code()) == 0;
}

}  // namespace limber
