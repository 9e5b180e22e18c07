#pragma once

#include <map>
#include <string>
#include <vector>

#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// How a state went from a mark to its saved bytes through job.once calls, which a rerun skips.
struct OnceChanges {
  struct Earlier {
    ResumePoint point;  ///< The mark, or the end of a job.once.
    std::string bytes;
  };

  /// For plain code that ran in between, and may have read the state.
  std::vector<Earlier> earlier;
  /// The job.once that left it as it is saved.
  ResumePoint last;
};

/// By state.
using OnceJournal = std::map<std::string, OnceChanges>;

/// The name of the checkpoint state that holds it, if it is not empty.
inline constexpr const char* kOnceJournalState = "limber.once";

std::string encode_once_journal(const OnceJournal& journal);
OnceJournal decode_once_journal(const std::string& bytes);

}  // namespace limber
