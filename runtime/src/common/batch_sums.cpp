#include "common/batch_sums.hpp"

#include <cereal/types/map.hpp>
#include <sstream>

#include "limber/checkpoint/state.hpp"

namespace limber {

void add_batch_sums(BatchSums& total, const BatchSums& part) {
  for (const auto& [step, by_name] : part) {
    for (const auto& [name, sum] : by_name) total[step][name] += sum;
  }
}

std::string encode_batch_sums(const BatchSums& sums) {
  if (sums.empty()) return {};
  std::ostringstream out;
  detail::save_state(sums, out);
  return out.str();
}

BatchSums decode_batch_sums(std::string_view bytes) {
  BatchSums sums;
  if (bytes.empty()) return sums;
  std::istringstream in{std::string(bytes)};
  detail::load_state(sums, in);
  return sums;
}

}  // namespace limber
