#include "table_headings.hpp"

#include <algorithm>
#include <array>

#include "table_cells.hpp"

namespace limber::tables {
namespace {

// Each column's own name, then its spellings as letters_of gives them, the surest first.
constexpr std::array<std::pair<std::string_view, std::string_view>, kNumColumns> kColumns{{
    {"num_nodes", " nodes node nodecount hosts machines "},
    {"num_replicas",
     " replicas replica replicacount gpus gpucount totalgpus workers ranks "
     "worldsize "},
    {"placement", " placement placements "},
    {"replicas_per_node",
     " replicaspernode gpuspernode gpupernode gpusnode gpunode gpusperhost gpuspermachine "
     "gpusperserver devicespernode workerspernode rankspernode procpernode procspernode "
     "processespernode taskspernode localworldsize "},
    {"global_batch_size",
     " globalbatchsize globalbatch globalbsz globalbs gbs totalbatchsize totalbatch totalbsz "
     "totaltrainbatchsize effectivebatchsize effectivebatch batchsizeglobal batchsizetotal "},
    {"accumulation_steps",
     " accumulationsteps accumsteps accumulation gradaccum gradaccumsteps gradacc gradaccsteps "
     "gradientaccumulation gradientaccumulationsteps microbatches gas gasteps "
     "accsteps updatefreq "},
    {"local_bsz",
     " localbsz localbs localbatch localbatchsize atomicbsz microbatch microbatchsize "
     "batchperreplica batchsizeperreplica perreplicabatchsize batchpergpu "
     "batchsizepergpu pergpubatchsize perdevicebatchsize perdevicetrainbatchsize "},
    {"steps", " steps stepcount count "},
    {"accum_count", " accumcount "},
    {"optim_count", " optimcount "},
    {"throughput", ""},  // parse_rate knows these three
    {"throughput_per_replica", ""},
    {"steps_per_second", ""},
    {"step_time", " steptime timeperstep stepduration iterationtime itertime "},
    {"sync_time", " synctime syncduration synchronizationtime synchronisationtime allreducetime "},
    {"accum_step_time", " accumsteptime "},
    {"optim_step_time", " optimsteptime "},
    {"optim_sync_time", " optimsynctime "},
    {"optim_update_time", " optimupdatetime "},
    {"data_wait_time", " datawaittime "},
    {"accum_step_time_sqr", " accumsteptimesqr "},
    {"optim_step_time_sqr", " optimsteptimesqr "},
}};

constexpr std::array<std::pair<Unit, std::string_view>, 5> kUnits{{
    {{0}, " s sec secs second seconds "},
    {{-3}, " ms msec msecs millis millisecond milliseconds "},
    {{-6}, " us usec usecs micros microsecond microseconds "},
    {{-9}, " ns nsec nanos nanosecond nanoseconds "},
    {{0, 60}, " mins minute minutes "},  // "min" could as well be a minimum
}};

std::optional<Heading> column_spelled(std::string_view letters) {
  for (const std::string_view prefix :
       {"", "num", "numberof", "noof", "of", "n", "mean", "avg", "average"}) {
    if (!letters.starts_with(prefix)) continue;
    const std::string_view word = letters.substr(prefix.size());
    for (int column = 0; column < kNumColumns; ++column) {
      const auto [name, spellings] = kColumns[column];
      if (!is_listed(word, spellings)) continue;
      const bool surest = is_listed(word, spellings.substr(0, spellings.find(' ', 1) + 1));
      return Heading{.column = static_cast<Column>(column),
                     .match = letters == letters_of(name) ? Match::kOwnName
                              : surest                    ? Match::kVariant
                                                          : Match::kSynonym};
    }
  }
  return std::nullopt;
}

bool remove_start(std::string_view& letters, std::initializer_list<std::string_view> starts) {
  const auto* const found =
      std::ranges::find_if(starts, [&](auto start) { return letters.starts_with(start); });
  if (found != starts.end()) letters.remove_prefix(found->size());
  return found != starts.end();
}

bool remove_per_step(std::string_view& letters) {
  if (!remove_ending(letters, {"step", "iteration", "iter", "it"})) return false;
  remove_ending(letters, {"per"});
  return true;
}

// A heading that no spelling fits, but whose words leave one meaning.
std::optional<Column> column_worded(std::string_view cell) {
  const auto only = [words = words_of(cell)](std::string_view first, std::string_view second) {
    return std::ranges::all_of(words, [&](const std::string& word) {
      return is_listed(word, first) || is_listed(word, second) ||
             is_listed(word, " n no nr num number of count total used ");
    });
  };
  constexpr std::string_view kMany = " nodes hosts machines servers instances vms ";
  constexpr std::string_view kOne = " node host machine server instance vm ";
  constexpr std::string_view kWhich = " compute gpu worker training allocated active in use ";
  const std::string letters = letters_of(cell);
  std::string_view rest = letters;
  remove_start(rest, {"num", "n"});
  if (is_listed(rest, kMany) || (has_word(cell, kMany) && only(kMany, kWhich)) ||
      (has_word(cell, kOne) && has_word(cell, " count ") && only(kOne, kWhich))) {
    return kNodes;
  }
  if (letters == "totalreplicas") return kReplicas;
  constexpr std::string_view kAccumulate = " accum accumulate accumulation accumulations ";
  if (has_word(cell, kAccumulate) &&
      only(kAccumulate, " grad grads gradient gradients step steps batches iter iters factor ")) {
    return kAccumulation;
  }
  return std::nullopt;
}

// A name that is followed by a unit or by "mean", as in "step time (ms/step)".
std::optional<Heading> qualified(const std::string& name, std::string_view qualifier) {
  remove_ending(qualifier, {"mean", "avg"});
  if (qualifier.starts_with("mean")) qualifier.remove_prefix(4);
  if (qualifier.starts_with("in")) qualifier.remove_prefix(2);
  remove_per_step(qualifier);
  const auto unit = parse_unit(qualifier);
  const bool samples = qualifier == "samples";
  if (!unit && !samples && !qualifier.empty()) return std::nullopt;
  const bool shortened = unit && (name == "step" || name == "sync");
  auto heading = column_spelled(shortened ? name + "time" : name);
  if (!heading) return std::nullopt;
  const bool is_batch = heading->column == kLocalBatch || heading->column == kGlobalBatch;
  if (samples ? !is_batch : heading->column < kStepTime) return std::nullopt;
  heading->unit = unit;
  heading->match = std::min(heading->match, shortened ? Match::kSynonym : Match::kVariant);
  return heading;
}

}  // namespace

std::string_view column_name(Column column) {
  return kColumns[column].first;
}

std::optional<Column> parse_rate(std::string_view cell) {
  std::string spelled;
  for (const char byte : cell) spelled += byte == '/' ? "per" : std::string(1, byte);
  spelled = letters_of(spelled);
  bool per_replica = false;
  for (const std::string_view each :
       {"pergpu", "perreplica", "perdevice", "perworker", "perrank"}) {
    const std::size_t at = spelled.find(each);
    if (at != std::string::npos) spelled.erase(at, each.size());
    per_replica = per_replica || at != std::string::npos;
  }
  std::string_view rest = spelled;
  while (remove_start(rest, {"mean", "average", "avg", "total", "global", "aggregate", "overall",
                             "training", "train"})) {
  }
  remove_ending(rest, {"mean", "avg", "total"});
  const bool named = remove_start(rest, {"throughput"}) || remove_ending(rest, {"throughput"});
  remove_start(rest, {"speed", "performance", "perf"});
  if (named) remove_start(rest, {"in"});
  const Column of_samples = per_replica ? kReplicaThroughput : kThroughput;
  if ((named && rest.empty()) || is_listed(rest, " fps ips ")) return of_samples;
  // Without "per", "step (s)" and "images" are no rates.
  const bool per = remove_ending(rest, {"persecond", "persec", "pers"});
  if (!per && !(remove_ending(rest, {"second", "sec", "s"}) && rest.ends_with('s'))) {
    return std::nullopt;
  }
  remove_ending(rest, {"s"});
  if (is_listed(rest, " sample image img im example sequence seq sentence item frame record ")) {
    return of_samples;
  }
  if (is_listed(rest, " step iteration iter it batche batch ") && per) return kStepRate;
  return std::nullopt;
}

std::optional<Heading> parse_heading(std::string_view cell) {
  const std::string letters = letters_of(cell);
  if (letters.size() > 48) return std::nullopt;
  if (const auto rate = parse_rate(cell)) return Heading{*rate};
  // The letters of "step (s)" and "step_s" spell the column of step counts.
  const bool step_in_seconds = letters == "steps" && cell.find_first_of("([_") < cell.size();
  if (letters.ends_with("gbs") && (words_of(cell).back() == "s" || cell.ends_with("Bs"))) {
    return std::nullopt;  // GB/s
  }
  if (auto heading = column_spelled(letters); heading && !step_in_seconds) return heading;
  for (std::size_t split = 1; split < letters.size(); ++split) {
    auto heading = qualified(letters.substr(0, split), std::string_view(letters).substr(split));
    if (heading) return heading;
  }
  if (std::string_view rest = letters; remove_per_step(rest)) {  // "ms/step"
    if (const auto unit = parse_unit(rest)) return Heading{kStepTime, unit};
  }
  if (const auto column = column_worded(cell)) return Heading{*column, {}, Match::kInferred};
  return std::nullopt;
}

std::optional<Unit> parse_unit(std::string_view cell) {
  const std::string letters = letters_of(cell);
  for (const auto& [unit, spellings] : kUnits) {
    if (is_listed(letters, spellings)) return unit;
  }
  return std::nullopt;
}

std::optional<Unit> unit_in_title(std::string_view title) {
  for (const std::string_view lead : {" in ", "(", "[", "nit: ", "nits: "}) {
    for (std::size_t at = 0; (at = title.find(lead, at)) != std::string_view::npos;) {
      at += lead.size();
      const std::string_view word = title.substr(at, title.find_first_of(" ,;([", at) - at);
      // "Trained in minutes" states no unit, and "in US East" neither.
      const auto unit = parse_unit(word);
      if (unit && unit->exponent < 0 && (word.size() > 3 || word.front() >= 'a')) return unit;
    }
  }
  return std::nullopt;
}

}  // namespace limber::tables
