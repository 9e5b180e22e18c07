#include "elastic/notes.hpp"

#include <nlohmann/json.hpp>

namespace limber {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contact, id, node, hosts, port, secret)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Member, contact, launch_id, launch_rank, gpu, newcomer,
                                   holds_state)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ElasticRoster, program, launch_id, min_replicas, max_replicas,
                                   members, state, refused)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Standing, order, name)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MemberReport, standing, reaches, gpu, newcomer, leaving, objects)

namespace {

// Notes are not synced, so a crash of the machine may leave a damaged one, which counts as none.
template <class Note>
std::optional<Note> read_note(const GenerationNotes& notes, const std::string& name) {
  const std::optional<std::string> text = notes.read(name);
  if (!text) return std::nullopt;
  try {
    return nlohmann::json::parse(*text).get<Note>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

std::string encode(const Member& member) {
  return nlohmann::json(member).dump();
}

std::string encode(const ElasticRoster& roster) {
  return nlohmann::json(roster).dump();
}

std::string encode(const MemberReport& report) {
  return nlohmann::json(report).dump();
}

Member decode_member(const std::string& text) {
  return nlohmann::json::parse(text);
}

std::optional<MemberReport> read_report(const GenerationNotes& notes, const Member& member) {
  return read_note<MemberReport>(notes, report_note(member));
}

std::optional<int> read_ending(const GenerationNotes& notes) {
  return read_note<int>(notes, kEndingNote);
}

ElasticStatus read_elastic_status(const std::filesystem::path& job_directory) {
  while (true) {
    const GenerationNotes notes = GenerationNotes::latest(job_directory);
    ElasticStatus status{notes.generation(), read_note<ElasticRoster>(notes, kRosterNote),
                         read_ending(notes)};
    if (!notes.succeeded()) return status;
  }
}

}  // namespace limber
