#include "common/agreement.hpp"

#include <fmt/format.h>

namespace limber {
namespace {

constexpr char kResult = 'r';
constexpr char kUsageError = 'u';
constexpr char kError = 'e';

}  // namespace

void require_same_on_all_ranks(ControlPlane& plane, const std::string& what,
                               const std::vector<std::pair<std::string, std::string>>& fields) {
  std::string own;
  for (const auto& [field, value] : fields) own.append(value).push_back('\0');
  const std::vector<std::string> all = plane.allgather("the set-up of " + what, own);
  for (int rank = 1; rank < plane.size(); ++rank) {
    const char* first = all[0].c_str();
    const char* other = all[rank].c_str();
    for (const auto& [field, value] : fields) {
      if (std::strcmp(first, other) != 0) {
        throw UsageError(
            fmt::format("{}: {} is {} on rank {}, but must be the same as rank 0's, {}", what,
                        field, other, rank, first));
      }
      first += std::strlen(first) + 1;
      other += std::strlen(other) + 1;
    }
  }
}

std::string on_rank_0(ControlPlane& plane, const std::string& tag,
                      const std::function<std::string()>& action) {
  std::string outcome;
  try {
    if (plane.rank() == 0) outcome = action() + kResult;
  } catch (const UsageError& error) {
    outcome = std::string(error.what()) + kUsageError;
  } catch (const std::exception& error) {
    outcome = std::string(error.what()) + kError;
  }
  outcome = plane.broadcast(tag, std::move(outcome));
  const char kind = outcome.back();
  outcome.pop_back();
  if (kind == kUsageError) throw UsageError(outcome);
  if (kind == kError) throw Error(outcome);
  return outcome;
}

}  // namespace limber
