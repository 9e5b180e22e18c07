#include "state/once_changes.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "limber/base/error.hpp"

namespace limber {

using Json = nlohmann::json;

// CBOR, since the states' bytes are not text.
std::string encode_once_journal(const OnceJournal& journal) {
  Json root = Json::object();
  for (const auto& [name, changes] : journal) {
    Json& steps = root[name];
    for (const auto& [point, bytes] : changes.earlier) {
      steps.push_back({point.section, point.event, Json::binary({bytes.begin(), bytes.end()})});
    }
    steps.push_back({changes.last.section, changes.last.event});
  }
  std::string bytes;
  Json::to_cbor(root, bytes);
  return bytes;
}

OnceJournal decode_once_journal(const std::string& bytes) {
  OnceJournal journal;
  try {
    const Json root = Json::from_cbor(bytes);
    for (const auto& entry : root.items()) {
      OnceChanges& changes = journal[entry.key()];
      for (const Json& step : entry.value()) {
        changes.last = {step.at(0), step.at(1)};
        if (step.size() < 3) continue;
        const Json::binary_t& earlier = step.at(2).get_binary();
        changes.earlier.push_back({changes.last, {earlier.begin(), earlier.end()}});
      }
    }
  } catch (const Json::exception& error) {
    throw Error(fmt::format("state \"{}\" is malformed: {}", kOnceJournalState, error.what()));
  }
  return journal;
}

}  // namespace limber
