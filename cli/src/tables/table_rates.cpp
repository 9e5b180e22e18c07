#include "table_rates.hpp"

#include <string>
#include <vector>

#include "table_cells.hpp"

namespace limber::tables {
namespace {

using Counts = RateUnit::Counts;
using Scope = RateUnit::Scope;

constexpr std::string_view kReplicaWords = " gpu replica device worker rank card chip accelerator ";
constexpr std::string_view kJobWords = " total global aggregate overall ";
constexpr std::string_view kScales = " k m thousand thousands million millions 1000 1000s x1000 ";

class Words {
 public:
  explicit Words(std::string_view text) {
    std::string spelled;
    for (const char byte : text) spelled += byte == '/' ? " per " : std::string(1, byte);
    words_ = words_of(spelled);
  }

  [[nodiscard]] std::ptrdiff_t size() const { return std::ssize(words_); }
  /// Empty beyond either end.
  std::string operator[](std::ptrdiff_t at) const {
    return at >= 0 && at < size() ? words_[at] : "";
  }

 private:
  std::vector<std::string> words_;
};

Counts counts_of(std::optional<Column> column) {
  return !column ? Counts::kOther : column == kStepRate ? Counts::kSteps : Counts::kSamples;
}

// What the unit that starts at a word counts, if one starts there.
Counts counted_at(const Words& words, std::ptrdiff_t at) {
  const std::string word = words[at];
  const bool scoped = words[at + 1] == "per" && is_listed(words[at + 2], kReplicaWords);
  const std::ptrdiff_t per = at + (scoped ? 3 : 1);
  const bool timed = words[per] == "per" && is_listed(words[per + 1], " s sec second ");
  const bool slower = words[per] == "per" && is_listed(words[per + 1], " ms min minute h hour ");
  const bool whole = word.ends_with("flops") || is_listed(word, " fps ips wps tps mfu ");
  if (!timed && !slower && !whole) return Counts::kUnstated;
  const std::string before = words[at - (words[at - 1] == "of" ? 2 : 1)];
  if (is_listed(before, kScales)) return Counts::kOther;
  const Counts counts = slower ? Counts::kOther : counts_of(parse_rate(whole ? word : word + "/s"));
  // "100 Gb/s" and "125 TFLOPS" describe the machine.
  const bool amount = kDigits.find(word.front()) != std::string_view::npos ||
                      (!before.empty() && before.find_first_not_of(kDigits) == std::string::npos);
  return counts == Counts::kOther && amount && !word.starts_with("tok") ? Counts::kUnstated
                                                                        : counts;
}

}  // namespace

RateUnit RateUnit::in_text(std::string_view text) {
  const Words words(text);
  const auto names_rate = [&](std::ptrdiff_t at) {
    return is_listed(words[at], " throughput speed performance ") ||
           counted_at(words, at) != Counts::kUnstated;
  };
  RateUnit unit;
  for (std::ptrdiff_t at = 0; at < words.size(); ++at) {
    if (unit.counts == Counts::kUnstated) unit.counts = counted_at(words, at);
    if (is_listed(words[at], kJobWords) && (names_rate(at + 1) || names_rate(at - 1))) {
      unit.scope = Scope::kJob;
    }
    // Only next to the rate: "batch 32 per GPU" says nothing of it.
    const bool after_rate = names_rate(at - 1) || (words[at - 2] == "per" && names_rate(at - 3)) ||
                            (is_listed(words[at - 1], " is are ") && names_rate(at - 2));
    const bool before_rate =
        at == 0 ? words.size() == 2 || names_rate(2)
                : words[at + 2] == "throughput" && !is_listed(words[at - 1], " batch size ") &&
                      words[at - 1].find_first_not_of(kDigits) != std::string::npos;
    if (words[at] != "per" || !(after_rate || before_rate)) continue;
    if (is_listed(words[at + 1], kReplicaWords)) unit.scope = Scope::kReplica;
    if (is_listed(words[at + 1], " node host machine server ")) unit.counts = Counts::kOther;
  }
  return unit;
}

RateUnit RateUnit::of_cell(std::string_view cell) {
  if (is_missing(cell) || is_listed(letters_of(cell), " mean avg average median ")) return {};
  if (is_listed(letters_of(cell), kJobWords)) return {.scope = Scope::kJob};
  RateUnit unit = in_text(cell);
  const std::optional<Column> column = parse_rate(cell);
  if (column == kReplicaThroughput) unit.scope = Scope::kReplica;
  const bool bare = letters_of(cell).find("throughput") != std::string::npos ||
                    (!column && unit.scope != Scope::kUnstated);
  if (unit.counts == Counts::kUnstated && !bare) unit.counts = counts_of(column);
  return unit;
}

RateUnit RateUnit::or_else(RateUnit other) const {
  return {counts == Counts::kUnstated ? other.counts : counts,
          scope == Scope::kUnstated ? other.scope : scope};
}

bool RateUnit::contradicts(RateUnit other) const {
  return or_else(other) != other.or_else(*this);
}

std::optional<Column> RateUnit::column() const {
  if (counts == Counts::kOther) return std::nullopt;
  if (counts == Counts::kSteps) return kStepRate;
  return scope == Scope::kReplica ? kReplicaThroughput : kThroughput;
}

}  // namespace limber::tables
