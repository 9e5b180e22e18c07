#include "common/names.hpp"

#include <nlohmann/json.hpp>

#include "limber/base/internal/check.hpp"
#include "limber/metrics/internal/tensorboard.hpp"

namespace limber {

void require_plain_name(std::string_view field, const std::string& name) {
  constexpr std::size_t kMaxBytes = 256;
  const nlohmann::json text = name.substr(0, kMaxBytes);
  using Handler = nlohmann::json::error_handler_t;
  const std::string shown = text.dump(-1, ' ', false, Handler::replace);
  require(!name.empty() && name.size() <= kMaxBytes, field, shown,
          fmt::format("be 1 to {} bytes long", kMaxBytes));
  require(shown == text.dump(-1, ' ', false, Handler::ignore), field, shown, "be valid UTF-8");
}

void CurveNames::admit(std::string_view name) {
  constexpr std::size_t kMaxCurves = 1000;
  if (names_.contains(name)) return;
  require_plain_name(field_, std::string(name));
  require(!name.starts_with(kOwnTagPrefix), field_, name, "not start with limber/");
  require(names_.size() < kMaxCurves, field_, name,
          fmt::format("be one of at most {} names", kMaxCurves));
  names_.emplace(name);
}

}  // namespace limber
