#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>

#include "commands.hpp"
#include "inputs/allocations.hpp"
#include "inputs/fit_inputs.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/fit/fit.hpp"
#include "limber/fit/goodput.hpp"
#include "limber/runtime/internal/planning.hpp"

namespace limber::cli {
namespace {

using nlohmann::json;

struct PlanArguments {
  std::string input;
  std::optional<std::int64_t> batch_size;
  std::optional<std::int64_t> max_batch_size;
  std::optional<std::int64_t> max_local_batch_size;
  std::optional<std::int64_t> reference_batch_size;
  std::optional<double> noise_scale;
  std::optional<std::string> loader;
  std::vector<int> replicas;
  std::optional<int> max_replicas;
  std::optional<int> replicas_per_node;
  double min_return = ScalingOptions{}.min_return;
  LinkArguments link;
  bool json = false;
};

// What a model file or a job directory gives to plan with.
struct Source {
  ThroughputModel model;
  std::optional<LoaderRecord> loader;
  std::vector<std::string> notes;
  std::vector<DataGap> gaps;
};

struct Report {
  BatchLimits limits;
  std::optional<GradientNoise> noise;
  ScalingPlan scaling;
};

std::optional<LoaderRecord> choose_loader(const JobRecord& record,
                                          const std::optional<std::string>& name) {
  if (name && record.loaders.contains(*name)) return record.loaders.at(*name);
  if (!name && record.loaders.empty()) return std::nullopt;
  if (!name && record.loaders.size() == 1) return record.loaders.begin()->second;
  std::vector<std::string> names;
  names.reserve(record.loaders.size());
  for (const auto& entry : record.loaders) {
    names.push_back(json(entry.first).dump(-1, ' ', true, json::error_handler_t::replace));
  }
  throw UsageError(fmt::format("--loader is {}, but must name one of the job's loaders: {}",
                               name ? fmt::format("\"{}\"", *name) : "not given",
                               fmt::join(names, ", ")));
}

Source load_source(const PlanArguments& arguments) {
  if (!is_folder(arguments.input)) {
    if (arguments.loader) throw UsageError("--loader needs a job directory, not a model file");
    if (arguments.link.link_gbps || arguments.link.gradient_mb) {
      throw UsageError(
          "--link-gbps and --gradient-mb need a job directory; for a model file, give them to "
          "limber fit");
    }
    return {load_model(arguments.input)};
  }
  const JobRecord record = read_job_record(arguments.input);
  FitResult fit = fit_job(record, arguments.link.fit_options(record.gradient_bytes));
  return {fit.model, choose_loader(record, arguments.loader), std::move(fit.notes),
          std::move(fit.gaps)};
}

BatchLimits limits_of(const PlanArguments& arguments, const std::optional<LoaderRecord>& loader) {
  for (const auto& [flag, value] : {std::pair{"--batch-size", arguments.batch_size},
                                    {"--max-local-batch-size", arguments.max_local_batch_size},
                                    {"--reference-batch-size", arguments.reference_batch_size}}) {
    require(value.value_or(1) >= 1, flag, value.value_or(1), "be at least 1");
  }
  if (!loader && !arguments.batch_size) {
    throw UsageError("--batch-size is required, because only a job directory records its own");
  }
  const BatchLimits job = loader ? recorded_limits(*loader) : BatchLimits{};
  const std::int64_t least = arguments.batch_size.value_or(job.min_batch_size);
  const bool adapts = loader && loader->max_batch_size;
  const std::int64_t most =
      arguments.max_batch_size.value_or(adapts ? std::max(least, job.max_batch_size) : least);
  require(most >= least, "--max-batch-size", most,
          fmt::format("be at least the batch size ({})", least));
  return {
      arguments.reference_batch_size.value_or(loader ? job.reference_batch_size : least), least,
      most,
      arguments.max_local_batch_size ? arguments.max_local_batch_size : job.max_local_batch_size,
      Accumulation::kOnlyOverCap};
}

std::optional<GradientNoise> noise_of(const PlanArguments& arguments,
                                      std::optional<LoaderRecord> loader,
                                      std::int64_t reference_batch_size) {
  if (const auto scale = arguments.noise_scale) {
    require(std::isfinite(*scale) && *scale >= 0, "--noise-scale", *scale,
            "be finite and at least 0");
    return GradientNoise{1, *scale / static_cast<double>(reference_batch_size)};
  }
  if (!loader || loader->noise.weight <= 0) return std::nullopt;
  loader->reference_batch_size = reference_batch_size;
  return GradientNoise{loader->grad_sqr(), loader->grad_var()};
}

std::vector<Allocation> allocations_of(const PlanArguments& arguments, const MeasuredRange& range) {
  const auto checked = [](std::string_view flag, int count) {
    require(count >= 1 && count <= kMaxPlannedReplicas, flag, count,
            fmt::format("be from 1 to {}", kMaxPlannedReplicas));
    return count;
  };
  if (!arguments.replicas.empty() && arguments.max_replicas) {
    throw UsageError("--replicas and --max-replicas cannot be used together");
  }
  const int per_node =
      checked("--replicas-per-node",
              arguments.replicas_per_node.value_or(default_replicas_per_node(range)));
  std::set<int> counts;
  for (const int count : arguments.replicas) counts.insert(checked("--replicas", count));
  if (counts.empty()) {
    const int most = arguments.max_replicas.value_or(default_max_replicas(range));
    counts = replica_counts(checked("--max-replicas", most), per_node);
  }
  return packed_on_nodes(counts, per_node);
}

bool is_extrapolated(const AllocationPlan& row, const MeasuredRange& range) {
  const auto [nodes, replicas] = row.allocation;
  return range.max_replicas > 0 &&
         (nodes > range.max_nodes || replicas > range.max_replicas ||
          (replicas - 1) / nodes >= range.max_replicas_per_node ||
          row.plan.local_bsz < range.min_local_bsz || row.plan.local_bsz > range.max_local_bsz);
}

// Goodput at the ends of its optimizer step's interval, as if the whole step were as uncertain.
std::pair<double, double> goodput_range(const AllocationPlan& row, const ThroughputModel& model) {
  const double per_step =
      row.plan.goodput * model.optim_step_time(row.allocation, row.plan.local_bsz);
  const auto [shortest, longest] = model.optim_step_interval(row.allocation, row.plan.local_bsz);
  return {per_step / longest, per_step / shortest};
}

// In samples. Infinite if the job has measured noise but no gradient.
double noise_scale(const Report& report) {
  const auto [sqr, var] = *report.noise;
  return var == 0 ? 0 : var / sqr * static_cast<double>(report.limits.reference_batch_size);
}

void print_report(const Report& report, const ThroughputModel& model, double min_return) {
  if (report.noise) {
    fmt::print("Planning for goodput at a gradient noise scale of {:.5g} samples.\n",
               noise_scale(report));
  } else {
    fmt::print(
        "Planning for throughput, because the gradient noise scale is unknown: large batches look\n"
        "better than they will train. Give --noise-scale to plan for goodput.\n");
  }
  const BatchLimits& limits = report.limits;
  fmt::print("Batch size {} to {}, reference {}, local batch {}.\n\n", limits.min_batch_size,
             limits.max_batch_size, limits.reference_batch_size,
             limits.max_local_batch_size ? fmt::format("at most {}", *limits.max_local_batch_size)
                                         : "unlimited");
  fmt::print(
      "nodes  replicas    batch  local batch  accum steps  samples/s  efficiency    goodput  "
      "speed-up  goodput's 90% range\n");
  bool any_extrapolated = false;
  for (const AllocationPlan& row : report.scaling.allocations) {
    const bool extrapolated = is_extrapolated(row, model.measured());
    const auto [low, high] = goodput_range(row, model);
    any_extrapolated = any_extrapolated || extrapolated;
    fmt::print(
        "{:>5}  {:>8}  {:>7}  {:>11}  {:>11}  {:>9.6g}  {:>10.3f}  {:>9.6g}  {:>8.2f}  {:>+9.0f}% "
        "to {:>+4.0f}%{}\n",
        row.allocation.num_nodes, row.allocation.num_replicas, row.plan.batch_size,
        row.plan.local_bsz, row.plan.accum_steps, row.plan.throughput, row.plan.efficiency,
        row.plan.goodput, row.speedup, 100 * (low / row.plan.goodput - 1),
        100 * (high / row.plan.goodput - 1), extrapolated ? " *" : "");
  }
  if (any_extrapolated) fmt::print("* The allocation or local batch is beyond those measured.\n");

  const AllocationPlan& last = report.scaling.allocations[report.scaling.last_paying];
  if (&last == &report.scaling.allocations.back()) {
    fmt::print("\nReplicas still pay at {}, the most that were planned.\n",
               last.allocation.num_replicas);
  } else {
    fmt::print(
        "\nMore replicas stop paying after {}: further ones add under {:g} each to the "
        "speed-up.\n",
        last.allocation.num_replicas, min_return);
  }
}

json report_to_json(const Report& report, const Source& source) {
  const BatchLimits& limits = report.limits;
  json root{{"objective", report.noise ? "goodput" : "throughput"},
            {"noise_scale", report.noise ? json(noise_scale(report)) : json()},
            {"reference_batch_size", limits.reference_batch_size},
            {"min_batch_size", limits.min_batch_size},
            {"max_batch_size", limits.max_batch_size},
            {"max_local_batch_size",
             limits.max_local_batch_size ? json(*limits.max_local_batch_size) : json()},
            {"last_paying_replicas",
             report.scaling.allocations[report.scaling.last_paying].allocation.num_replicas},
            {"notes", source.notes}};
  for (const AllocationPlan& row : report.scaling.allocations) {
    const auto [low, high] = goodput_range(row, source.model);
    root["allocations"].push_back(
        {{"num_nodes", row.allocation.num_nodes},
         {"num_replicas", row.allocation.num_replicas},
         {"batch_size", row.plan.batch_size},
         {"local_bsz", row.plan.local_bsz},
         {"accum_steps", row.plan.accum_steps},
         {"throughput", row.plan.throughput},
         {"efficiency", row.plan.efficiency},
         {"goodput", row.plan.goodput},
         {"goodput_low", low},
         {"goodput_high", high},
         {"speedup", row.speedup},
         {"extrapolated", is_extrapolated(row, source.model.measured())}});
  }
  return root;
}

int plan(const PlanArguments& arguments) {
  require(arguments.min_return >= 0 && arguments.min_return <= 1, "--min-return",
          arguments.min_return, "be from 0 to 1");
  const Source source = load_source(arguments);
  const MeasuredRange& range = source.model.measured();
  Report report{.limits = limits_of(arguments, source.loader)};
  report.noise = noise_of(arguments, source.loader, report.limits.reference_batch_size);
  report.scaling = plan_scaling(source.model, allocations_of(arguments, range), report.limits,
                                report.noise, {.min_return = arguments.min_return});
  if (arguments.json) {
    fmt::print("{}\n", report_to_json(report, source).dump(2));
  } else {
    print_notes(source.notes);
    print_report(report, source.model, arguments.min_return);
    print_gaps(source.gaps);
  }
  return exit_code::kFinished;
}

}  // namespace

Command plan_command() {
  const auto a = std::make_shared<PlanArguments>();
  return {
      .name = "plan",
      .summary = "Show the best batch split, goodput and speed-up for each allocation",
      .example =
          "limber plan runs/mnist\n"
          "limber plan model.json --batch-size 128 --max-batch-size 4096 --noise-scale 2000",
      .arguments =
          {{"INPUT", &a->input,
            "A model file, or a job directory, which also gives the batch limits and noise scale",
            true},
           {"--batch-size", &a->batch_size, "The initial and smallest global batch"},
           {"--max-batch-size", &a->max_batch_size, "The largest; without it the batch is fixed"},
           {"--max-local-batch-size", &a->max_local_batch_size, "What fits on one replica"},
           {"--reference-batch-size", &a->reference_batch_size,
            "The batch that the learning rate was tuned for (default: the initial one)"},
           {"--noise-scale", &a->noise_scale,
            "The gradient noise scale in samples; without one, plans for throughput"},
           {"--loader", &a->loader, "Which training loader, if the job has several"},
           {"--replicas", &a->replicas, "The replica counts to plan, such as 1,4,16"},
           {"--max-replicas", &a->max_replicas,
            "Plan up to this many (default: twice the most measured, and at least 8)"},
           {"--replicas-per-node", &a->replicas_per_node,
            "What a node holds (default: as measured across nodes, or else all)"},
           {"--min-return", &a->min_return, "The speed-up that a replica must add to pay"},
           {"--link-gbps", &a->link.link_gbps, kLinkHelp},
           {"--gradient-mb", &a->link.gradient_mb, kGradientHelp},
           {"--json", &a->json, "Print one JSON object"}},
      .run = [a] { return plan(*a); }};
}

}  // namespace limber::cli
