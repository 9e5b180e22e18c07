#include "timing_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "limber/base/error.hpp"
#include "table_rows.hpp"

namespace limber {
namespace {

using namespace tables;

void check_keys(std::size_t count) {
  if (count <= kMaxTableKeys) return;
  throw UsageError(
      fmt::format("there are more than the limit of {} configurations", kMaxTableKeys));
}

void add_row(ProfileRow& sum, const ProfileKey& key, ProfileRow row) {
  for (const auto count : {&ProfileRow::accum_count, &ProfileRow::optim_count}) {
    if (row.*count > std::numeric_limits<std::int64_t>::max() - sum.*count) {
      throw UsageError(fmt::format("too many steps to count at local_bsz {}", key.local_bsz));
    }
  }
  if (sum.optim_count > 0 && row.optim_count > 0) {
    const double ratio =
        static_cast<double>(row.optim_count) / static_cast<double>(sum.optim_count);
    for (const auto part : {&ProfileRow::optim_sync_time, &ProfileRow::optim_update_time}) {
      if (row.*part == 0) row.*part = sum.*part * ratio;
      if (sum.*part == 0) sum.*part = row.*part / ratio;
    }
  }
  sum += row;
}

// Lines that repeat a configuration, as in a log of every step, become one row. A rare line that is
// far from the rest, such as a first step that compiles kernels, would move that row's mean.
class RepeatedLines {
 public:
  explicit RepeatedLines(ProfileTable& profile) : profile_(profile) {}

  void add(const ProfileKey& key, const ProfileRow& row, std::int64_t line) {
    const int half_octave = static_cast<int>(std::floor(2 * std::log2(mean_of(row))));
    Band& band = bands_.try_emplace({key, half_octave}, Band{.first_line = line}).first->second;
    add_row(band.sum, key, row);
    ++band.lines;
    if (bands_.size() >= kMostBands) flush();
  }

  void flush() {
    std::vector<Band> of_key;
    for (auto entry = bands_.begin(); entry != bands_.end();) {
      const ProfileKey key = entry->first.first;
      of_key.clear();
      for (; entry != bands_.end() && entry->first.first == key; ++entry) {
        of_key.push_back(entry->second);
      }
      merge_without_strays(key, of_key);
    }
    bands_.clear();
  }

  void describe(std::vector<std::string>& notes) const {
    if (strays_ == 0) return;
    notes.push_back(
        fmt::format("ignored {} line{} whose step time is far from the others of its "
                    "configuration, from line {}",
                    strays_, strays_ == 1 ? "" : "s", first_stray_line_));
  }

 private:
  // The lines of one configuration whose times are alike. Only sums are kept, to bound memory.
  struct Band {
    ProfileRow sum;
    std::int64_t lines = 0;
    std::int64_t first_line = 0;
  };

  static constexpr std::size_t kMostBands = std::size_t{1} << 17;
  static constexpr double kStrayFactor = 2;
  static constexpr std::int64_t kLinesPerStray =
      20;  // slow steps that are commoner are a real cost

  static double mean_of(const ProfileRow& row) {
    return row.optim_step_time / static_cast<double>(row.optim_count);
  }

  // By steps, of bands in ascending order.
  static double median_of(const std::vector<Band>& bands) {
    double above = 0;
    for (const Band& band : bands) above += static_cast<double>(band.sum.optim_count);
    const double half = above / 2;
    for (const Band& band : bands) {
      above -= static_cast<double>(band.sum.optim_count);
      if (above <= half) return mean_of(band.sum);
    }
    return mean_of(bands.back().sum);
  }

  void merge_without_strays(const ProfileKey& key, const std::vector<Band>& bands) {
    const double usual = median_of(bands);
    const auto is_stray = [&](const Band& band) {
      return std::max(mean_of(band.sum) / usual, usual / mean_of(band.sum)) > kStrayFactor;
    };
    std::int64_t lines = 0;
    std::int64_t strays = 0;
    for (const Band& band : bands) {
      lines += band.lines;
      if (is_stray(band)) strays += band.lines;
    }
    const bool rare = lines >= 3 && strays <= std::max<std::int64_t>(1, lines / kLinesPerStray);
    for (const Band& band : bands) {
      if (rare && is_stray(band)) {
        strays_ += band.lines;
        first_stray_line_ = std::min(first_stray_line_, band.first_line);
      } else {
        merge_row(profile_, key, band.sum);
      }
    }
  }

  ProfileTable& profile_;
  std::map<std::pair<ProfileKey, int>, Band> bands_;
  std::int64_t strays_ = 0;
  std::int64_t first_stray_line_ = std::numeric_limits<std::int64_t>::max();
};

}  // namespace

void merge_row(ProfileTable& profile, const ProfileKey& key, const ProfileRow& row) {
  add_row(profile[key], key, row);
  check_keys(profile.size());
}

std::vector<std::string> read_timing_table(std::istream& input, ProfileTable& profile,
                                           TableOptions& options) {
  TableReader table(input, Needs::kTimings);
  RowReader rows(table, options.replicas_per_node);
  RepeatedLines repeated(profile);
  while (table.next()) {
    if (!options.groups.admits(table)) continue;
    const ProfileKey key = rows.key();
    const ProfileRow row = rows.timings(key);
    if (row.optim_count > 0 && row.optim_step_time > 0) {
      options.groups.observe(table, key,
                             row.optim_step_time / static_cast<double>(row.optim_count));
    }
    if (table.layout().has_counters() || row.optim_count == 0) {
      merge_row(profile, key, row);
    } else {
      repeated.add(key, row, table.line());
    }
  }
  repeated.flush();
  std::vector<std::string> notes = table.notes();
  notes.insert(notes.end(), rows.assumptions().begin(), rows.assumptions().end());
  options.groups.finish_table(notes);
  repeated.describe(notes);
  return notes;
}

std::vector<std::string> read_timing_table(std::istream& input, ProfileTable& profile) {
  TableOptions options;
  return read_timing_table(input, profile, options);
}

std::vector<ProfileKey> read_key_table(std::istream& input, std::vector<std::string>& notes,
                                       std::optional<int> replicas_per_node) {
  TableReader table(input, Needs::kKeys);
  RowReader rows(table, replicas_per_node);
  std::vector<ProfileKey> keys;
  while (table.next()) {
    keys.push_back(rows.key());
    check_keys(keys.size());
  }
  for (std::string& note : table.notes()) notes.push_back(std::move(note));
  notes.insert(notes.end(), rows.assumptions().begin(), rows.assumptions().end());
  return keys;
}

}  // namespace limber
