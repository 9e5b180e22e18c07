#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "limber/base/internal/check.hpp"
#include "model_state.hpp"

namespace limber {
namespace {

using namespace fitting;
using Json = nlohmann::ordered_json;

// A reader ignores fields that it does not know. Anything that changes a prediction, such as a
// new term, takes a new number.
constexpr int kFormat = 2;
constexpr std::string_view kType = "limber.model";
constexpr int kDeepestNesting = 16;

Json encode_terms(const Terms<double>& terms, std::string_view TermInfo::* name) {
  Json json = Json::object();
  for (int term = 0; term < kNumTerms; ++term) {
    if (!(kTermInfo[term].*name).empty()) json[std::string(kTermInfo[term].*name)] = terms[term];
  }
  return json;
}

Json encode_batches(const BatchFactors& factors, const char* name) {
  Json json = Json::array();
  for (const auto& [local_bsz, factor] : factors) {
    json.push_back({{"local_bsz", local_bsz}, {name, factor}});
  }
  return json;
}

Json encode_corrections(const Corrections& corrections) {
  Json json{{"batches", encode_batches(corrections.batches, "compute")},
            {"allocations", Json::array()},
            {"anchors", Json::array()}};
  for (const auto& [allocation, factors] : corrections.allocations) {
    json["allocations"].push_back({{"num_nodes", allocation.num_nodes},
                                   {"num_replicas", allocation.num_replicas},
                                   {"compute", factors.compute},
                                   {"network", factors.network}});
  }
  for (const auto& [allocation, anchor] : corrections.anchors.all()) {
    json["anchors"].push_back({{"num_nodes", allocation.num_nodes},
                               {"num_replicas", allocation.num_replicas},
                               {"compute", anchor.compute},
                               {"batches", encode_batches(anchor.step, "step")}});
  }
  return json;
}

Json encode_uncertainty(const Uncertainty& uncertainty) {
  Json covariance = Json::object();
  for (int i = 0; i < kNumTerms; ++i) {
    for (int j = 0; j <= i; ++j) {
      if (uncertainty.covariance[i][j] == 0) continue;
      covariance[std::string(kTermInfo[i].name)][std::string(kTermInfo[j].name)] =
          uncertainty.covariance[i][j];
    }
  }
  return {{"row_deviation", uncertainty.row_deviation},
          {"deviation_per_doubling", uncertainty.deviation_per_doubling},
          {"slower_per_doubling", uncertainty.slower_per_doubling},
          {"unmeasured_link", uncertainty.unmeasured_link},
          {"log_covariance", covariance}};
}

// A place in the file, whose errors name it.
class Field {
 public:
  Field(const nlohmann::json& json, std::string path) : json_(json), path_(std::move(path)) {}

  [[nodiscard]] bool has(std::string_view name) const {
    expect(json_.is_object(), "be an object");
    return json_.contains(name);
  }

  Field operator[](std::string_view name) const {
    std::string path = path_.empty() ? std::string(name) : fmt::format("{}.{}", path_, name);
    if (!has(name)) throw UsageError(fmt::format("{} is missing", path));
    return {json_.at(name), std::move(path)};
  }

  [[nodiscard]] std::vector<Field> items() const {
    expect(json_.is_array(), "be an array");
    std::vector<Field> items;
    for (const nlohmann::json& item : json_) {
      items.emplace_back(item, fmt::format("{}[{}]", path_, items.size()));
    }
    return items;
  }

  [[nodiscard]] double number(double least, double most) const {
    expect(json_.is_number() && json_.get<double>() >= least && json_.get<double>() <= most,
           fmt::format("be a number from {} to {}", least, most));
    return json_.get<double>();
  }

  template <class Integer>
  [[nodiscard]] Integer whole(std::uint64_t least) const {
    constexpr std::uint64_t kMost = std::numeric_limits<Integer>::max();
    expect(json_.is_number_unsigned() && json_.get<std::uint64_t>() >= least &&
               json_.get<std::uint64_t>() <= kMost,
           fmt::format("be a whole number from {} to {}", least, kMost));
    return json_.get<Integer>();
  }

  [[nodiscard]] bool is(std::string_view text) const {
    return json_.is_string() && json_.get_ref<const std::string&>() == text;
  }

  void expect(bool holds, std::string_view rule) const {
    if (holds) return;
    require(false, path_.empty() ? "the model" : path_, json_.dump(-1, ' ', true).substr(0, 40),
            rule);
  }

 private:
  const nlohmann::json& json_;
  std::string path_;
};

Terms<double> decode_terms(const Field& field, ModelKind kind, int format) {
  Terms<double> terms{};
  for (int term = 0; term < kNumTerms; ++term) {
    const TermInfo& info = kTermInfo[term];
    const std::string_view name = kind == ModelKind::kPollux ? info.pollux_name : info.name;
    const bool absent = name.empty() || (format == 1 && term >= kCrowdingCompute);
    terms[term] = absent ? info.neutral : field[name].number(info.least, info.most);
  }
  validate_terms(terms, kind);
  return terms;
}

double decode_factor(const Field& field) {
  return field.number(0.01, 100);
}

BatchFactors decode_batches(const Field& field, std::string_view name) {
  BatchFactors factors;
  for (const Field& item : field.items()) {
    factors[item["local_bsz"].whole<std::int64_t>(1)] = decode_factor(item[name]);
  }
  return factors;
}

Allocation decode_allocation(const Field& field) {
  return {field["num_nodes"].whole<int>(1), field["num_replicas"].whole<int>(1)};
}

Corrections decode_corrections(const Field& field, int format) {
  Corrections corrections{.batches = decode_batches(field["batches"], "compute")};
  for (const Field& item : field["allocations"].items()) {
    corrections.allocations[decode_allocation(item)] = {decode_factor(item["compute"]),
                                                        decode_factor(item["network"])};
  }
  if (format == 1) return corrections;
  for (const Field& item : field["anchors"].items()) {
    corrections.anchors.add(decode_allocation(item), {decode_factor(item["compute"]),
                                                      decode_batches(item["batches"], "step")});
  }
  return corrections;
}

Uncertainty decode_uncertainty(const Field& field, int format) {
  Uncertainty uncertainty{field["row_deviation"].number(0, 1e3),
                          field["deviation_per_doubling"].number(0, 1e3)};
  if (format > 1) {
    uncertainty.slower_per_doubling = field["slower_per_doubling"].number(0, 1e3);
    uncertainty.unmeasured_link = field["unmeasured_link"].number(0, 1e3);
  }
  const Field covariance = field["log_covariance"];
  for (int i = 0; i < kNumTerms; ++i) {
    if (!covariance.has(kTermInfo[i].name)) continue;
    const Field row = covariance[kTermInfo[i].name];
    for (int j = 0; j < kNumTerms; ++j) {
      if (!row.has(kTermInfo[j].name)) continue;
      uncertainty.covariance[i][j] = uncertainty.covariance[j][i] =
          row[kTermInfo[j].name].number(-1e6, 1e6);
    }
  }
  return uncertainty;
}

MeasuredRange decode_measured(const Field& field) {
  return {field["max_nodes"].whole<int>(0), field["max_replicas"].whole<int>(0),
          field["max_replicas_per_node"].whole<int>(0),
          field["min_local_bsz"].whole<std::int64_t>(0),
          field["max_local_bsz"].whole<std::int64_t>(0)};
}

// Unordered, because an ordered object takes quadratic time to build.
nlohmann::json parse(std::string_view text) {
  const auto limit_depth = [](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
    require(depth <= kDeepestNesting, "the depth of nesting", depth,
            fmt::format("be at most {}", kDeepestNesting));
    return true;
  };
  try {
    return nlohmann::json::parse(text, limit_depth);
  } catch (const nlohmann::json::parse_error& error) {
    throw UsageError(fmt::format("the model is not valid JSON at byte {}", error.byte));
  } catch (const nlohmann::json::out_of_range&) {
    throw UsageError("the model holds a number that is too large");
  }
}

}  // namespace

std::string encode_model(const ThroughputModel& model) {
  const detail::ModelState& state = detail::ModelState::of(model);
  const MeasuredRange& range = state.measured;
  Json json{{"type", kType},
            {"format", kFormat},
            {"kind", state.kind == ModelKind::kPollux ? "pollux" : "default"},
            {"pollux", encode_terms(from_pollux(state.pollux), &TermInfo::pollux_name)}};
  if (state.kind == ModelKind::kDefault) {
    json["terms"] = encode_terms(state.terms, &TermInfo::name);
    json["corrections"] = encode_corrections(state.corrections);
  }
  json["measured"] = {{"max_nodes", range.max_nodes},
                      {"max_replicas", range.max_replicas},
                      {"max_replicas_per_node", range.max_replicas_per_node},
                      {"min_local_bsz", range.min_local_bsz},
                      {"max_local_bsz", range.max_local_bsz}};
  json["uncertainty"] = encode_uncertainty(state.uncertainty);
  return json.dump(2) + '\n';
}

ThroughputModel decode_model(std::string_view json) {
  const nlohmann::json document = parse(json);
  const Field root(document, "");
  root["type"].expect(root["type"].is(kType), fmt::format("be \"{}\"", kType));
  const int format = root["format"].whole<int>(1);
  require(format <= kFormat, "format", format,
          fmt::format("be at most {}: a newer Limber wrote this model", kFormat));
  const Field kind = root["kind"];
  kind.expect(kind.is("default") || kind.is("pollux"), R"(be "default" or "pollux")");

  detail::ModelState state{.kind = ModelKind::kPollux};
  state.terms = decode_terms(root["pollux"], ModelKind::kPollux, format);
  state.pollux = to_pollux(state.terms);
  if (kind.is("default")) {
    state.kind = ModelKind::kDefault;
    state.terms = decode_terms(root["terms"], ModelKind::kDefault, format);
    state.corrections = decode_corrections(root["corrections"], format);
  }
  if (root.has("measured")) state.measured = decode_measured(root["measured"]);
  if (root.has("uncertainty")) {
    state.uncertainty = decode_uncertainty(root["uncertainty"], format);
  }
  return state.to_model();
}

}  // namespace limber
