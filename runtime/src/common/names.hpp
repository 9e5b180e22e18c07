#pragma once

#include <set>
#include <string>
#include <string_view>

namespace limber {

/// Throws a UsageError unless `name` is 1 to 256 bytes of UTF-8, and so comes back unchanged from
/// a checkpoint.
void require_plain_name(std::string_view field, const std::string& name);

/// The names of the trainer's curves so far.
class CurveNames {
 public:
  /// `field` says in errors where a name came from.
  explicit CurveNames(const char* field) : field_(field) {}

  /// Throws a UsageError for a new name that is not plain, passes for Limber's, or is one too many.
  void admit(std::string_view name);

 private:
  const char* field_;
  std::set<std::string, std::less<>> names_;
};

}  // namespace limber
