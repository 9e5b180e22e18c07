#include <fmt/format.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <charconv>
#include <sstream>

#include "command.hpp"
#include "limber/base/error.hpp"

namespace limber::cli {
namespace {

// Ends a word like [a,b], which CLI11 would split into a list. No argument can hold it.
constexpr char kGuard = '\0';

// Last first, as CLI11 takes them.
std::vector<std::string> guarded_words(char** first, char** last) {
  std::vector<std::string> words(first, last);
  std::ranges::reverse(words);
  for (std::string& word : words) {
    if (word.starts_with('[') && word.ends_with(']')) word += kGuard;
  }
  return words;
}

// Stricter than CLI11's own conversion, which reads 010 as 8 and an empty value as 0.
template <class Value>
Value convert(const std::string& name, const std::string& text) {
  if constexpr (std::is_same_v<Value, std::string>) {
    return text;
  } else {
    Value value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size()) {
      const char* const kind = std::is_integral_v<Value> ? "a whole number" : "a number";
      throw UsageError(fmt::format("{} is \"{}\", but must be {}{}", name, text, kind,
                                   error == std::errc::result_out_of_range ? " in range" : ""));
    }
    return value;
  }
}

template <class Value>
CLI::Option* add_each(CLI::App& app, const Argument& argument,
                      const std::function<void(Value)>& store) {
  const std::string name = argument.name.substr(argument.name.rfind(',') + 1);
  const CLI::callback_t callback = [name, store](const CLI::results_t& texts) {
    for (const std::string& text : texts)
      store(convert<Value>(name, text.substr(0, text.find(kGuard))));
    return true;
  };
  const char* const type = std::is_integral_v<Value>         ? "INT"
                           : std::is_floating_point_v<Value> ? "NUMBER"
                                                             : "TEXT";
  return app.add_option(argument.name, callback, argument.help)->type_name(type);
}

CLI::Option* add(CLI::App& app, const Argument& argument, bool* target) {
  return app.add_flag_callback(argument.name, [target] { *target = true; }, argument.help);
}

template <class Value>
CLI::Option* add(CLI::App& app, const Argument& argument, Value* target) {
  return add_each<Value>(app, argument, [target](Value value) { *target = std::move(value); })
      ->default_str(argument.required ? "" : fmt::format("{}", *target));
}

template <class Value>
CLI::Option* add(CLI::App& app, const Argument& argument, std::optional<Value>* target) {
  return add_each<Value>(app, argument, [target](Value value) { *target = std::move(value); });
}

template <class Value>
CLI::Option* add(CLI::App& app, const Argument& argument, std::vector<Value>* target) {
  // The first value replaces the default.
  const auto append = [target, given = false](Value value) mutable {
    if (!std::exchange(given, true)) target->clear();
    target->push_back(std::move(value));
  };
  CLI::Option* const option = add_each<Value>(app, argument, append)->expected(1, -1);
  if (std::is_arithmetic_v<Value>) option->delimiter(',');
  return option->allow_extra_args(option->get_positional());
}

std::string indented(const std::string& text) {
  std::string result;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) result += "\n  " + line;
  return result;
}

}  // namespace

int dispatch(const std::vector<Command>& commands, const std::string& version, int argc,
             char** argv) {
  CLI::App app("Elastic, adaptive-batch, data-parallel training.", "limber");
  app.set_version_flag("--version", "limber " + version);
  app.require_subcommand(0, 1);
  app.footer("`limber SUBCOMMAND --help` shows its options and an example.");
  // What follows "--" goes to a command's list unparsed.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  std::vector<std::string>* verbatim = nullptr;
  for (const Command& command : commands) {
    CLI::App& parser = *app.add_subcommand(command.name, command.summary);
    parser.footer("Example:" + indented(command.example));
    for (const Argument& argument : command.arguments) {
      CLI::Option* const option =
          std::visit([&](auto* target) { return add(parser, argument, target); }, argument.target);
      auto* const* list = std::get_if<std::vector<std::string>*>(&argument.target);
      if (list != nullptr && option->get_positional() && end - dashes > 1 &&
          command.name == argv[1]) {
        verbatim = *list;
      } else {
        option->required(argument.required);
      }
    }
  }
  try {
    app.parse(guarded_words(argv + 1, verbatim != nullptr ? dashes : end));
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) == 0) return exit_code::kFinished;
    // The parser's message cannot tell that a word such as "--" or "merge" was left out.
    for (const Command& command : commands) {
      if (app.got_subcommand(command.name))
        fmt::print(stderr, "Example:{}\n", indented(command.example));
    }
    return exit_code::kBadUsage;
  }
  if (verbatim != nullptr) verbatim->insert(verbatim->end(), dashes + 1, end);
  for (const Command& command : commands) {
    if (app.got_subcommand(command.name)) return command.run();
  }
  fmt::print(stderr, "{}", app.help());
  return exit_code::kBadUsage;
}

}  // namespace limber::cli
