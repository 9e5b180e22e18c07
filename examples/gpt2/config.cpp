#include "config.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <limber/base/error.hpp>
#include <nlohmann/json.hpp>
#include <system_error>

namespace gpt2 {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::int64_t kLargestSize = 1 << 24;

Json parse(const std::filesystem::path& file) {
  const auto unreadable = [&](const std::string& why) {
    return limber::UsageError(fmt::format("cannot read '{}': {}", file.string(), why));
  };
  std::ifstream in(file);
  if (!in) throw unreadable(std::generic_category().message(errno));
  Json json;
  try {
    json = Json::parse(in);
  } catch (const std::exception& error) {
    throw unreadable(error.what());
  }
  if (!json.is_object()) throw unreadable("it is not a JSON object");
  return json;
}

// A field that the file leaves out keeps its default.
class Fields {
 public:
  explicit Fields(const std::filesystem::path& file) : file_(file), json_(parse(file)) {}

  void require(bool holds, const char* name, std::string_view rule) const {
    if (holds) return;
    throw limber::UsageError(fmt::format("{}: {} is {}, but must {}", file_.string(), name,
                                         has(name) ? json_[name].dump() : "left out", rule));
  }

  void expect(const char* name, const Json& only_value) const {
    require(!has(name) || json_[name] == only_value, name, "be " + only_value.dump());
  }

  void read_size(const char* name, std::int64_t& value) const {
    if (!has(name)) return;
    const Json& field = json_[name];
    require(field.is_number_integer() && field >= 1 && field <= kLargestSize, name,
            fmt::format("be a whole number from 1 to {}", kLargestSize));
    field.get_to(value);
  }

  void read_fraction(const char* name, double& value) const {
    if (!has(name)) return;
    const Json& field = json_[name];
    require(field.is_number() && field >= 0 && field <= 1, name, "be a number from 0 to 1");
    field.get_to(value);
  }

  void read_switch(const char* name, bool& value) const {
    if (!has(name)) return;
    require(json_[name].is_boolean(), name, "be true or false");
    json_[name].get_to(value);
  }

  void read_activation(const char* name, Activation& value) const {
    if (!has(name)) return;
    const Json& field = json_[name];
    const bool tanh = field == "gelu_new" || field == "gelu_fast" || field == "gelu_pytorch_tanh";
    require(tanh || field == "gelu" || field == "relu", name,
            "be gelu_new, gelu_fast, gelu_pytorch_tanh, gelu or relu");
    value = tanh ? Activation::kTanhGelu : field == "gelu" ? Activation::kGelu : Activation::kRelu;
  }

 private:
  [[nodiscard]] bool has(const char* name) const {
    return json_.contains(name) && !json_[name].is_null();
  }

  std::filesystem::path file_;
  Json json_;
};

}  // namespace

Config read_config(const std::filesystem::path& file) {
  const Fields fields(file);
  fields.expect("model_type", "gpt2");
  fields.expect("add_cross_attention", false);
  fields.expect("pruned_heads", Json::object());

  Config config;
  fields.read_size("vocab_size", config.vocab_size);
  // Four sizes have a second name, which wins.
  for (const char* name : {"n_positions", "max_position_embeddings"}) {
    fields.read_size(name, config.n_positions);
  }
  for (const char* name : {"n_embd", "hidden_size"}) fields.read_size(name, config.n_embd);
  for (const char* name : {"n_layer", "num_hidden_layers"}) fields.read_size(name, config.n_layer);
  for (const char* name : {"n_head", "num_attention_heads"}) fields.read_size(name, config.n_head);
  fields.require(config.n_embd % config.n_head == 0, "n_head",
                 fmt::format("divide n_embd, {}", config.n_embd));
  config.n_inner = 4 * config.n_embd;
  fields.read_size("n_inner", config.n_inner);
  fields.read_activation("activation_function", config.activation_function);
  fields.read_fraction("embd_pdrop", config.embd_pdrop);
  fields.read_fraction("attn_pdrop", config.attn_pdrop);
  fields.read_fraction("resid_pdrop", config.resid_pdrop);
  fields.read_fraction("layer_norm_epsilon", config.layer_norm_epsilon);
  fields.read_fraction("initializer_range", config.initializer_range);
  fields.read_switch("scale_attn_weights", config.scale_attn_weights);
  fields.read_switch("scale_attn_by_inverse_layer_idx", config.scale_attn_by_inverse_layer_idx);
  fields.read_switch("tie_word_embeddings", config.tie_word_embeddings);
  return config;
}

void copy_config(const std::filesystem::path& from, const std::filesystem::path& to) {
  Json json = parse(from);
  json["model_type"] = "gpt2";
  json["architectures"] = Json::array({"GPT2LMHeadModel"});
  for (const char* name : {"dtype", "torch_dtype"}) {
    if (json.contains(name)) json[name] = "float32";
  }
  std::ofstream out(to);
  if (!(out << json.dump(2) << '\n' << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + to.string());
  }
}

}  // namespace gpt2
