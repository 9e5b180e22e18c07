#pragma once

#include "elastic/next_roster.hpp"
#include "limber/checkpoint/internal/generation_notes.hpp"

// What the members of a generation write down for each other, for joiners and for launchers.
namespace limber {

inline constexpr const char* kRosterNote = "roster";
/// The job's exit code. Whoever reads it forms no further group.
inline constexpr const char* kEndingNote = "ending";
/// The state of a job that is ending is durable.
inline constexpr const char* kSavedNote = "saved";
/// A joiner on another node wants the members to listen for it.
inline constexpr const char* kRemoteNote = "remote";

inline std::string report_note(const Member& member) {
  return "report-" + member.contact.id;
}

std::string encode(const Member& member);
std::string encode(const ElasticRoster& roster);
std::string encode(const MemberReport& report);

Member decode_member(const std::string& text);
std::optional<MemberReport> read_report(const GenerationNotes& notes, const Member& member);
std::optional<int> read_ending(const GenerationNotes& notes);

}  // namespace limber
