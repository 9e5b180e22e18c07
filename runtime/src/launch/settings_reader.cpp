#include "launch/settings_reader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>
#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <cmath>
#include <variant>
#include <vector>

#include "launch/spelling.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/runtime/internal/elastic_roster.hpp"

namespace limber {
namespace {

// Keeps every deadline within the range of the clock.
constexpr double kMaxSeconds = 1e9;

using Ranks = std::vector<std::int64_t>;
using Names = std::vector<std::string>;
using Field = std::variant<bool*, std::int64_t*, std::uint64_t*, double*, std::string*,
                           std::optional<std::int64_t>*, std::optional<double>*, Ranks*, Names*>;

std::map<std::string, Field> fields_of(Settings& s) {
  return {
      {"seed", &s.seed},
      {"checkpoint.every_seconds", &s.checkpoint.every_seconds},
      {"checkpoint.every_steps", &s.checkpoint.every_steps},
      {"checkpoint.keep", &s.checkpoint.keep},
      {"timeout.start", &s.timeout.start},
      {"timeout.heartbeat", &s.timeout.heartbeat},
      {"timeout.collective", &s.timeout.collective},
      {"timeout.save", &s.timeout.save},
      {"limit.steps", &s.limit.steps},
      {"limit.seconds", &s.limit.seconds},
      {"limit.non_finite_steps", &s.limit.non_finite_steps},
      {"network.interface", &s.network.interface},
      {"network.shared_memory", &s.network.shared_memory},
      {"network.wire", &s.network.wire},
      {"log.level", &s.log.level},
      {"log.progress_seconds", &s.log.progress_seconds},
      {"trace.every", &s.trace.every},
      {"trace.active", &s.trace.active},
      {"trace.start_step", &s.trace.start_step},
      {"trace.end_step", &s.trace.end_step},
      {"trace.ranks", &s.trace.ranks},
      {"trace.dir", &s.trace.dir},
      {"trace.nsight", &s.trace.nsight},
      {"memory.every", &s.memory.every},
      {"memory.active", &s.memory.active},
      {"memory.start_step", &s.memory.start_step},
      {"memory.end_step", &s.memory.end_step},
      {"memory.all_ranks", &s.memory.all_ranks},
      {"memory.dir", &s.memory.dir},
      {"metrics.every_seconds", &s.metrics.every_seconds},
      {"metrics.every_steps", &s.metrics.every_steps},
      {"metrics.tensorboard", &s.metrics.tensorboard},
      {"check.divergence", &s.check.divergence},
      {"elastic.min_replicas", &s.elastic.min_replicas},
      {"elastic.max_replicas", &s.elastic.max_replicas},
      {"init.from", &s.init.from},
      {"init.states", &s.init.states},
  };
}

void at_least(const std::string& key, std::int64_t value, std::int64_t least) {
  require(value >= least, key, value, fmt::format("be at least {}", least));
}

template <class Section>
void validate_schedule(const std::string& name, const Section& s) {
  at_least(name + ".every", s.every, 0);
  at_least(name + ".active", s.active, 1);
  require(s.every == 0 || s.active <= s.every, name + ".active", s.active,
          fmt::format("be at most {}.every, {}", name, s.every));
  require(!s.dir.empty() && s.dir.find('\0') == std::string::npos, name + ".dir",
          fmt::format("{:?}", s.dir), "name a folder");
  if (!s.start_step && !s.end_step) return;
  require(s.start_step.has_value(), name + ".start_step", "unset",
          fmt::format("be given with {}.end_step", name));
  require(s.end_step.has_value(), name + ".end_step", "unset",
          fmt::format("be given with {}.start_step", name));
  require(*s.start_step >= 1, name + ".start_step", *s.start_step,
          "be at least 1, the number of the first step");
  require(*s.end_step >= *s.start_step, name + ".end_step", *s.end_step,
          fmt::format("be at least {}.start_step, {}", name, *s.start_step));
}

void validate_elastic(const Settings::Elastic& s) {
  require(s.min_replicas || !s.max_replicas, "elastic.min_replicas", "unset",
          "be given with elastic.max_replicas");
  const std::int64_t least = s.min_replicas.value_or(1);
  const std::int64_t most = s.max_replicas.value_or(least);
  require(least >= 1 && least <= kMaxElasticReplicas, "elastic.min_replicas", least,
          fmt::format("be from 1 to {}", kMaxElasticReplicas));
  require(most >= least && most <= kMaxElasticReplicas, "elastic.max_replicas", most,
          fmt::format("be from elastic.min_replicas, {}, to {}", least, kMaxElasticReplicas));
}

void validate(const Settings& s) {
  const auto seconds = [](const char* key, double value, double least) {
    require(value >= least && value <= kMaxSeconds, key, value,
            fmt::format("be from {} to {} seconds", least, kMaxSeconds));
  };
  seconds("checkpoint.every_seconds", s.checkpoint.every_seconds, 0);
  at_least("checkpoint.every_steps", s.checkpoint.every_steps, 0);
  require(s.checkpoint.keep >= 1 && s.checkpoint.keep <= 1'000'000, "checkpoint.keep",
          s.checkpoint.keep, "be from 1 to 1000000");
  seconds("timeout.start", s.timeout.start, 0.1);
  seconds("timeout.heartbeat", s.timeout.heartbeat, 0.1);
  seconds("timeout.collective", s.timeout.collective, 0.1);
  seconds("timeout.save", s.timeout.save, 0.1);
  at_least("limit.steps", s.limit.steps.value_or(0), 0);
  seconds("limit.seconds", s.limit.seconds.value_or(1), 0.1);
  at_least("limit.non_finite_steps", s.limit.non_finite_steps, 1);
  require(s.network.wire == "float32" || s.network.wire == "bfloat16", "network.wire",
          fmt::format("{:?}", s.network.wire), "be float32 or bfloat16");
  log_level(s);
  seconds("log.progress_seconds", s.log.progress_seconds, 0);
  validate_schedule("trace", s.trace);
  for (const std::int64_t rank : s.trace.ranks) at_least("a rank in trace.ranks", rank, 0);
  validate_schedule("memory", s.memory);
  seconds("metrics.every_seconds", s.metrics.every_seconds, 0.01);
  at_least("metrics.every_steps", s.metrics.every_steps, 0);
  const std::string& divergence = s.check.divergence;
  require(divergence == "warn" || divergence == "error" || divergence == "off", "check.divergence",
          fmt::format("{:?}", divergence), "be warn, error or off");
  validate_elastic(s.elastic);
  require(s.init.from.find('\0') == std::string::npos, "init.from",
          fmt::format("{:?}", s.init.from), "name a folder");
}

std::string variable_for(std::string key) {
  std::ranges::transform(key, key.begin(), [](unsigned char c) {
    return c == '.' ? '_' : static_cast<char>(std::toupper(c));
  });
  return "LIMBER_" + key;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

// Two wrong letters make another word of a short name: LIMBER_BIN is no slip for LIMBER_DIR.
bool is_slip_for(std::string_view name, std::string_view known) {
  const bool is_short = known.size() <= std::string_view("LIMBER_RANK").size();
  return edit_distance(name, known) <=
         (is_short && !std::ranges::is_permutation(name, known) ? 1 : 2);
}

// Kubernetes gives every pod variables for each service, and limber-metrics is a likely name.
bool describes_a_service(std::string_view name, const Variables& variables) {
  const std::size_t end = std::min(name.find("_SERVICE_"), name.find("_PORT"));
  return end != std::string_view::npos &&
         variables.contains(fmt::format("{}_SERVICE_HOST", name.substr(0, end)));
}

// Each assign() sets a field from a variable's text or a file's node; `where` names it in errors.
template <class T>
void assign(T& field, const std::string& where, const std::string& text) {
  if constexpr (std::is_same_v<T, std::string>) {
    field = text;
  } else if constexpr (std::is_same_v<T, bool>) {
    const std::string word = lower_case(text);
    field = word == "true" || word == "1";
    require(field || word == "false" || word == "0", where, text, "be true, false, 1 or 0");
  } else {
    field = parse_number<T>(where, text);
  }
}

template <class T>
void assign(T& field, const std::string& where, const toml::node& node) {
  const char* rule = "be a whole number";
  bool fits = node.is_integer();
  if constexpr (std::is_same_v<T, std::string>) {
    rule = "be a string in quotes", fits = node.is_string();
  } else if constexpr (std::is_same_v<T, bool>) {
    rule = "be true or false", fits = node.is_boolean();
  } else if constexpr (std::is_same_v<T, double>) {
    rule = "be a number", fits = node.is_number();
  } else if constexpr (std::is_unsigned_v<T>) {
    rule = "be a whole number, at least 0";
  }
  const std::optional<T> value = fits ? node.value<T>() : std::nullopt;
  if (!value) {
    std::ostringstream shown;
    node.visit([&](const auto& concrete) { shown << concrete; });
    require(false, where, shown.str(), rule);
  }
  field = *value;
}

void assign(Ranks& field, const std::string& where, const std::string& text) {
  field.clear();
  if (text == "all") return;
  std::string words = text;
  std::ranges::replace_if(words, [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
  std::istringstream list(words);
  for (std::string word; list >> word;) assign(field.emplace_back(), "a rank in " + where, word);
  require(!field.empty(), where, fmt::format("{:?}", text), "be all, or ranks such as 0,2");
}

void assign(Ranks& field, const std::string& where, const toml::node& node) {
  field.clear();
  if (const auto* text = node.as_string()) {
    assign(field, where, text->get());
  } else if (const auto* list = node.as_array()) {
    require(!list->empty(), where, "[]", "be \"all\", or ranks such as [0, 2]");
    for (const toml::node& rank : *list) assign(field.emplace_back(), where, rank);
  } else {
    assign(field.emplace_back(), where, node);
  }
}

void assign(Names& field, const std::string& where, const std::string& text) {
  boost::split(field, text, boost::is_any_of(","));
  for (std::string& name : field) {
    boost::trim(name);
    require(!name.empty(), where, fmt::format("{:?}", text), "be names such as model,rate");
  }
}

void assign(Names& field, const std::string& where, const toml::node& node) {
  field.clear();
  if (const auto* list = node.as_array()) {
    require(!list->empty(), where, "[]", "be names such as [\"model\"], or be left out for all");
    for (const toml::node& name : *list) assign(field.emplace_back(), where, name);
  } else {
    std::string text;
    assign(text, where, node);
    assign(field, where, text);
  }
}

template <class Source>
void assign_field(const Field& field, const std::string& where, const Source& source) {
  std::visit(
      [&](auto* target) {
        if constexpr (requires { target->emplace(); }) {
          assign(target->emplace(), where, source);
        } else {
          assign(*target, where, source);
        }
      },
      field);
}

class Reader {
 public:
  explicit Reader(Settings& settings) : fields_(fields_of(settings)) {}

  void apply_file(const std::string& path) {
    std::optional<std::string> text;
    try {
      text = read_small_file(path);
    } catch (const Error& error) {
      throw UsageError(fmt::format("LIMBER_CONFIG: {}", error.what()));
    }
    require(text.has_value(), "LIMBER_CONFIG", path, "name a file that exists");
    if (text->find('\0') != std::string::npos) {
      throw UsageError(fmt::format("{} looks like UTF-16, but TOML must be saved as UTF-8", path));
    }
    try {
      apply_table(toml::parse(*text, std::string_view(path)), "", path);
    } catch (const toml::parse_error& error) {
      throw UsageError(
          fmt::format("{}:{}: {}", path, error.source().begin.line, error.description()));
    }
  }

  void apply_variables(const Variables& variables) {
    std::vector<std::string> known = {"LIMBER_DIR",    "LIMBER_RANK",      "LIMBER_REPLICAS",
                                      "LIMBER_CONFIG", "LIMBER_LAUNCH_ID", "LIMBER_COORDINATOR",
                                      "LIMBER_TOKEN",  "LIMBER_TERMINAL",  "LIMBER_STOP_CODE"};
    std::vector<std::string> sections;
    for (const auto& [key, field] : fields_) {
      const std::string& name = known.emplace_back(variable_for(key));
      if (const auto text = lookup(variables, name)) assign_field(field, name, *text);
      // Trainers had been free to use LIMBER_INIT_ for variables of their own.
      if (const auto dot = key.find('.'); dot != std::string::npos && !key.starts_with("init.")) {
        sections.push_back(variable_for(key.substr(0, dot + 1)));
      }
    }
    // Only near misses are errors, since scripts and trainers have variables of their own.
    for (const auto& entry : variables) {
      const std::string& name = entry.first;
      if (!name.starts_with("LIMBER_") || describes_a_service(name, variables)) continue;
      const std::string guess = nearest_name(name, known);
      const auto in_section = [&](const std::string& section) {
        return (name + '_').starts_with(section);
      };
      if (guess != name &&
          (is_slip_for(name, guess) || std::ranges::any_of(sections, in_section))) {
        throw UsageError(fmt::format("unknown variable {}; did you mean {}?", name, guess));
      }
    }
  }

 private:
  [[nodiscard]] bool is_section(const std::string& key) const {
    return std::ranges::any_of(
        fields_, [&](const auto& field) { return field.first.starts_with(key + '.'); });
  }

  void apply_table(const toml::table& table, const std::string& prefix, const std::string& path) {
    for (const auto& [name, node] : table) {
      const std::string key = prefix + std::string(name.str());
      const std::string place = fmt::format("{}:{}", path, node.source().begin.line);
      if (const auto field = fields_.find(key); field != fields_.end()) {
        assign_field(field->second, fmt::format("{}: {}", place, key), node);
      } else if (node.is_table() && (!node.as_table()->empty() || is_section(key))) {
        apply_table(*node.as_table(), key + ".", path);
      } else {
        std::vector<std::string> keys;
        keys.reserve(fields_.size());
        for (const auto& known : fields_) keys.push_back(known.first);
        throw UsageError(fmt::format("{}: unknown key {}; did you mean {}?", place, key,
                                     nearest_name(key, keys)));
      }
    }
  }

  std::map<std::string, Field> fields_;
};

}  // namespace

Settings read_settings(Settings from_code, const Variables& variables) {
  Reader reader(from_code);
  if (const auto path = lookup(variables, "LIMBER_CONFIG")) reader.apply_file(*path);
  reader.apply_variables(variables);
  validate(from_code);
  return from_code;
}

std::map<std::string, std::string> describe_settings(Settings settings) {
  std::map<std::string, std::string> values;
  const auto text = [](const auto* value) {
    if constexpr (requires { value->has_value(); }) {
      return *value ? fmt::to_string(**value) : "unset";
    } else if constexpr (std::is_same_v<decltype(value), const Ranks*> ||
                         std::is_same_v<decltype(value), const Names*>) {
      return fmt::to_string(fmt::join(*value, ","));
    } else {
      return fmt::to_string(*value);
    }
  };
  for (const auto& [key, field] : fields_of(settings)) values[key] = std::visit(text, field);
  return values;
}

LogLevel log_level(const Settings& settings) {
  constexpr std::array<std::string_view, 5> kNames{"debug", "info", "warning", "error", "off"};
  const std::string name = lower_case(settings.log.level);
  const auto* const found = std::ranges::find(kNames, name == "warn" ? "warning" : name);
  require(found != kNames.end(), "log.level", fmt::format("\"{}\"", settings.log.level),
          "be debug, info, warning, error or off");
  return static_cast<LogLevel>(found - kNames.begin());
}

}  // namespace limber
