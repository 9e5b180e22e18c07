#include "limber/base/internal/boot_id.hpp"

#include <fstream>

namespace limber {

const std::string& boot_id() {
  // Never destroyed, since a thread may ask while the process exits.
  static const std::string* const id = [] {
    auto* const word = new std::string;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> *word;
    return word;
  }();
  return *id;
}

}  // namespace limber
