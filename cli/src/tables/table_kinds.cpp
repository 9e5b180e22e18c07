#include "table_kinds.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <set>
#include <vector>

#include "table_cells.hpp"
#include "table_numbers.hpp"

namespace limber::tables {
namespace {

// Between two groups' step times, in logarithms: all one way, or at a quarter of them.
constexpr double kSteadyDifference = 0.1;
constexpr double kLargeDifference = 0.4;

// As a whole heading, these tell groups apart whatever their times are: the first two by names,
// the third by numbers too.
constexpr std::string_view kChips = " gpu gpus device accelerator chip card hardware hw tpu ";
constexpr std::string_view kKinds =
    " cluster platform system model arch architecture workload application app task benchmark "
    "dataset framework optimizer dtype datatype ";
constexpr std::string_view kSettings =
    " precision amp seqlen seqlength sequencelength contextlength imagesize resolution modelsize "
    "params parameters layers hiddensize tp pp tensorparallel pipelineparallel zerostage ";
// These, and the above within a longer heading, may as well describe the configuration.
constexpr std::string_view kHints =
    " interconnect network net fabric link backend instance machine node server vm sku processor "
    "config configuration setup variant version runtime strategy environment env ";

constexpr std::string_view kAccelerators =
    " k80 p40 p100 v100 t4 a10 a10g a30 a40 a100 a800 a4000 a5000 a6000 l4 l40 l40s h20 h100 h200 "
    "h800 gh200 b100 b200 gb200 mi100 mi210 mi250 mi250x mi300 mi300x gaudi gaudi2 gaudi3 rtx2080 "
    "rtx3080 rtx3090 rtx4080 rtx4090 rtx5090 ";
// Words of a value that count, number or measure something, and name nothing.
constexpr std::string_view kFiller =
    " x \u00d7 gpu gpus cuda node nodes host nvidia tesla % gb gib mb mib w c mhz s ms ";
constexpr std::string_view kRepeats =
    " run rep repeat repetition replicate trial seed epoch iter iteration step steps time "
    "timestamp walltime date datetime rank id index idx sample samples attempt ";

using Times = std::map<ProfileKey, LogMean>;
using Group = std::pair<const std::string, Times>;

bool is_digit(char byte) {
  return byte >= '0' && byte <= '9';
}

std::string without_digits(std::string text) {
  std::erase_if(text, is_digit);
  return text;
}

bool has_kind_word(std::string_view heading) {
  return std::ranges::any_of(std::array{kChips, kKinds, kSettings, kHints}, [&](auto list) {
    return has_word(heading, list) || is_listed(subject_of(heading), list);
  });
}

template <class Test>
bool any_pair(const WatchedColumn& column, Test test) {
  for (auto first = column.by_value.begin(); first != column.by_value.end(); ++first) {
    for (auto second = std::next(first); second != column.by_value.end(); ++second) {
      if (test(*first, *second)) return true;
    }
  }
  return false;
}

// "8x Tesla V100" has the parts 8, v and 100.
std::multiset<std::string> parts_of(std::string_view value) {
  std::vector<std::string> runs;
  for (const std::string& word : words_of(value)) {
    for (std::size_t i = 0; i < word.size(); ++i) {
      if (i == 0 || is_digit(word[i]) != is_digit(word[i - 1])) runs.emplace_back();
      runs.back() += word[i];
    }
  }
  std::multiset<std::string> parts;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    // The size of a cloud's instance, as in p3.8xlarge, counts its GPUs.
    const bool size = runs[i] == "xlarge" || (i + 1 < runs.size() && runs[i + 1] == "xlarge");
    if (!size && !is_listed(runs[i], kFiller)) parts.insert(runs[i]);
  }
  return parts;
}

bool is_name(const std::string& value) {
  return !is_missing(value) &&
         std::ranges::any_of(parts_of(value), [](const auto& part) { return !is_digit(part[0]); });
}

bool restates(const std::string& part, const ProfileKey& key) {
  const std::optional<double> number = parse_number(part, '.');
  const auto batch = static_cast<double>(key.local_bsz);
  const double replicas = key.num_replicas;
  return number == key.num_nodes || number == replicas || number == replicas / key.num_nodes ||
         number == batch || number == batch * replicas;
}

// "1x A100" and "8x A100" are one name, if the rows have that many replicas.
bool names_differ(const Group& first, const Group& second) {
  const auto says_more = [](const Group& group, const Group& other) {
    std::vector<std::string> own;
    std::ranges::set_difference(parts_of(group.first), parts_of(other.first),
                                std::back_inserter(own));
    return std::ranges::any_of(own, [&](const std::string& part) {
      return !std::ranges::all_of(group.second,
                                  [&](const auto& row) { return restates(part, row.first); });
    });
  };
  const bool respelled =
      letters_of(first.first) == letters_of(second.first) &&
      std::ranges::count(first.first, '.') == std::ranges::count(second.first, '.');
  return !respelled && (says_more(first, second) || says_more(second, first));
}

std::string accelerator_in(const std::string& value) {
  const std::vector<std::string> words = words_of(value);
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::string word = words[i] == "rtx" && i + 1 < words.size() ? "rtx" + words[i + 1] : words[i];
    const std::size_t start = word.find_first_not_of("0123456789x");  // of 8xa100
    if (start == std::string::npos) continue;
    word.erase(0, start);
    if (is_listed(word, kAccelerators)) return word;
  }
  return {};
}

// Such as NVLink on one node and InfiniBand on two, or a label for each configuration.
bool describes_configuration(const WatchedColumn& column) {
  std::map<std::pair<int, int>, const std::string*> of_allocation;
  bool follows_allocation = true;
  bool labels_one = true;
  for (const auto& [value, times] : column.by_value) {
    if (value.empty()) continue;
    labels_one = labels_one && times.size() == 1;
    for (const auto& [key, time] : times) {
      const auto entry = of_allocation.try_emplace({key.num_nodes, key.num_replicas}, &value).first;
      follows_allocation = follows_allocation && entry->second == &value;
    }
  }
  return follows_allocation || labels_one;
}

struct Comparison {
  Comparison(const Times& first, const Times& second) {
    for (const auto& [key, time] : first) {
      const auto other = second.find(key);
      if (other == second.end()) continue;
      const double difference = time.sum / time.count - other->second.sum / other->second.count;
      ++shared;
      slower += difference > kSteadyDifference ? 1 : 0;
      faster += difference < -kSteadyDifference ? 1 : 0;
      far += std::abs(difference) > kLargeDifference ? 1 : 0;
    }
  }

  // One slow run, or a difference at one or two configurations, may be chance.
  [[nodiscard]] bool differ() const {
    const bool steady = shared >= 3 && 3 * std::max(slower, faster) >= 2 * shared;
    return steady || (far >= 2 && 4 * far >= shared);
  }
  [[nodiscard]] bool agree() const { return shared > 2 * far && !differ(); }

  std::size_t shared = 0;
  std::size_t slower = 0;
  std::size_t faster = 0;
  std::size_t far = 0;
};

// Such as 1, 2, 3 or a, b, c under "run", or a count of five or more under any heading.
bool numbers_repeats(const WatchedColumn& column) {
  std::set<std::string> stems;
  std::set<double> numbers;
  for (const auto& [value, times] : column.by_value) {
    if (value.empty()) continue;
    stems.insert(value.size() == 1 ? "" : without_digits(letters_of(value)));
    if (const auto number = parse_number(value, '.')) numbers.insert(*number);
  }
  const auto count = static_cast<double>(numbers.size());
  if (count >= 5 && *numbers.rbegin() - *numbers.begin() == count - 1) return true;
  const std::string letters = letters_of(column.heading);
  std::string_view bare = letters;
  remove_ending(bare, {"id", "no", "num", "number"});
  // A stem that the heading does not share, as in resnet18 and resnet50, names something.
  return (has_word(column.heading, kRepeats) || is_listed(bare, kRepeats)) && stems.size() == 1 &&
         (stems.begin()->size() <= 2 || letters.find(*stems.begin()) != std::string::npos);
}

// Such as "warm-up" beside a few lines of a log.
bool holds_remarks(const WatchedColumn& column) {
  double blank = 0;
  double filled = 0;
  for (const auto& [value, times] : column.by_value) {
    for (const auto& [key, time] : times) (value.empty() ? blank : filled) += time.count;
  }
  return blank >= 2 * filled;
}

}  // namespace

std::string subject_of(std::string_view heading) {
  const std::string letters = letters_of(heading);
  std::string_view subject = letters;
  while (!is_listed(subject, kKinds) &&
         remove_ending(subject, {"type", "name", "kind", "model", "sku", "variant", "family"})) {
  }
  return is_listed(subject, kChips) ? "gpu" : subject.empty() ? letters : std::string(subject);
}

bool is_named_as_group(const WatchedColumn& column) {
  std::set<std::string> accelerators;
  for (const auto& [value, times] : column.by_value) accelerators.insert(accelerator_in(value));
  accelerators.erase("");
  if (accelerators.size() > 1) return true;

  const std::string subject = subject_of(column.heading);
  if (is_listed(subject, kSettings)) {  // a blank may be the rest of a merged cell
    return column.by_value.size() - column.by_value.count("") > 1;
  }
  if (subject == "gpu" || is_listed(subject, kKinds) ||
      is_listed(letters_of(column.heading), " instancetype machinetype nodetype ")) {
    // Under "GPU", 3 and cuda:3 are a device's number, but 3090 is its name.
    const auto named = [](const std::string& value) {
      return is_name(value) || (value.size() > 3 && std::ranges::all_of(value, is_digit));
    };
    return any_pair(column, [&](const Group& first, const Group& second) {
      return named(first.first) && named(second.first) && names_differ(first, second);
    });
  }
  if (!has_kind_word(column.heading) || column.too_many_values) return false;
  return !describes_configuration(column) &&
         any_pair(column, [](const Group& first, const Group& second) {
           return is_name(first.first) && is_name(second.first) && names_differ(first, second) &&
                  !Comparison(first.second, second.second).agree();
         });
}

bool is_timed_as_group(const WatchedColumn& column) {
  if (column.too_many_values) return false;
  const bool of_kinds = has_kind_word(column.heading);
  if (!of_kinds && numbers_repeats(column)) return false;
  const bool blank_counts = of_kinds || !holds_remarks(column);
  return any_pair(column, [&](const Group& first, const Group& second) {
    return (blank_counts || !first.first.empty()) &&
           Comparison(first.second, second.second).differ();
  });
}

}  // namespace limber::tables
