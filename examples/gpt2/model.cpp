#include "model.hpp"

#include <cmath>
#include <limits>

namespace gpt2 {
namespace {

using torch::Tensor;
using torch::nn::Module;

constexpr std::int64_t kVocabularyAlignment = 64;

// Its weight is input by output, the transpose of torch::nn::Linear's.
struct Projection : Module {
  Projection(std::int64_t inputs, std::int64_t outputs)
      : weight(register_parameter("weight", torch::empty({inputs, outputs}))),
        bias(register_parameter("bias", torch::zeros({outputs}))) {}

  Tensor forward(const Tensor& x) const { return torch::addmm(bias, x, weight); }

  Tensor weight;
  Tensor bias;
};

struct LayerNorm : Module {
  explicit LayerNorm(const Config& config)
      : weight(register_parameter("weight", torch::ones({config.n_embd}))),
        bias(register_parameter("bias", torch::zeros({config.n_embd}))),
        epsilon(config.layer_norm_epsilon) {}

  Tensor forward(const Tensor& x) const {
    return torch::layer_norm(x, weight.sizes(), weight, bias, epsilon);
  }

  Tensor weight;
  Tensor bias;
  double epsilon;
};

template <class Layer, class... Arguments>
std::shared_ptr<Layer> add(Module& parent, const std::string& name, const Arguments&... arguments) {
  return parent.register_module(name, std::make_shared<Layer>(arguments...));
}

Tensor add_table(Module& parent, const std::string& name, const Tensor& weight) {
  return add<Module>(parent, name)->register_parameter("weight", weight);
}

// Activations have one row for each token of each sequence.
struct Attention : Module {
  Attention(const Config& config, std::int64_t layer)
      : input(add<Projection>(*this, "c_attn", config.n_embd, 3 * config.n_embd)),
        output(add<Projection>(*this, "c_proj", config.n_embd, config.n_embd)),
        heads(config.n_head),
        head_width(config.n_embd / config.n_head),
        dropout(config.attn_pdrop) {
    if (config.scale_attn_weights) scale /= std::sqrt(head_width);
    if (config.scale_attn_by_inverse_layer_idx) scale /= static_cast<double>(layer + 1);
  }

  Tensor forward(const Tensor& x, std::int64_t length) const {
    std::vector<Tensor> qkv = input->forward(x).view({-1, length, 3, heads, head_width}).unbind(2);
    for (Tensor& part : qkv) part = part.transpose(1, 2);
    const Tensor mixed = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], {}, is_training() ? dropout : 0, /*is_causal=*/true, scale);
    return output->forward(mixed.transpose(1, 2).reshape(x.sizes()));
  }

  std::shared_ptr<Projection> input;
  std::shared_ptr<Projection> output;
  std::int64_t heads;
  std::int64_t head_width;
  double dropout;
  double scale = 1;
};

struct FeedForward : Module {
  explicit FeedForward(const Config& config)
      : input(add<Projection>(*this, "c_fc", config.n_embd, config.n_inner)),
        output(add<Projection>(*this, "c_proj", config.n_inner, config.n_embd)),
        activation(config.activation_function) {}

  Tensor forward(const Tensor& x) const { return output->forward(activate(input->forward(x))); }

  Tensor activate(const Tensor& x) const {
    if (activation == Activation::kRelu) return torch::relu(x);
    return torch::gelu(x, activation == Activation::kTanhGelu ? "tanh" : "none");
  }

  std::shared_ptr<Projection> input;
  std::shared_ptr<Projection> output;
  Activation activation;
};

struct Block : Module {
  Block(const Config& config, std::int64_t layer)
      : attention_norm(add<LayerNorm>(*this, "ln_1", config)),
        attention(add<Attention>(*this, "attn", config, layer)),
        feed_forward_norm(add<LayerNorm>(*this, "ln_2", config)),
        feed_forward(add<FeedForward>(*this, "mlp", config)),
        dropout(config.resid_pdrop) {}

  Tensor forward(Tensor x, std::int64_t length) const {
    x = x + drop(attention->forward(attention_norm->forward(x), length));
    return x + drop(feed_forward->forward(feed_forward_norm->forward(x)));
  }

  Tensor drop(const Tensor& x) const { return torch::dropout(x, dropout, is_training()); }

  std::shared_ptr<LayerNorm> attention_norm;
  std::shared_ptr<Attention> attention;
  std::shared_ptr<LayerNorm> feed_forward_norm;
  std::shared_ptr<FeedForward> feed_forward;
  double dropout;
};

// A GPU's fast matrix kernels need aligned rows, which 50,257 logits are not. So this adds
// logits of minus infinity, which change no probability.
Tensor padded_logits(const Tensor& x, const Tensor& head) {
  if (x.size(0) < x.size(1)) return torch::linear(x, head);  // too few rows to repay the copy
  const std::int64_t vocabulary = head.size(0);
  const std::int64_t padding = -vocabulary & (kVocabularyAlignment - 1);
  const Tensor bias = torch::constant_pad_nd(head.new_zeros({vocabulary}), {0, padding},
                                             -std::numeric_limits<float>::infinity());
  return torch::linear(x, torch::constant_pad_nd(head, {0, 0, 0, padding}), bias);
}

}  // namespace

class Model::Transformer : public Module {
 public:
  explicit Transformer(const Config& config)
      : tokens_(add_table(*this, "wte", torch::empty({config.vocab_size, config.n_embd}))),
        positions_(add_table(*this, "wpe", torch::empty({config.n_positions, config.n_embd}))),
        dropout_(config.embd_pdrop) {
    const auto list = add<Module>(*this, "h");
    for (std::int64_t layer = 0; layer < config.n_layer; ++layer) {
      blocks_.push_back(add<Block>(*list, std::to_string(layer), config, layer));
    }
    final_norm_ = add<LayerNorm>(*this, "ln_f", config);
  }

  const Tensor& token_embeddings() const { return tokens_; }

  Tensor forward(const Tensor& inputs) const {
    const std::int64_t length = inputs.size(1);
    Tensor x = torch::embedding(tokens_, inputs) + positions_.narrow(0, 0, length);
    x = torch::dropout(x.flatten(0, 1), dropout_, is_training());
    for (const auto& block : blocks_) x = block->forward(x, length);
    return final_norm_->forward(x);
  }

 private:
  Tensor tokens_;
  Tensor positions_;
  double dropout_;
  std::vector<std::shared_ptr<Block>> blocks_;
  std::shared_ptr<LayerNorm> final_norm_;
};

Model::Model(const Config& config)
    : config_(config), transformer_(add<Transformer>(*this, "transformer", config)) {
  const Tensor& embeddings = transformer_->token_embeddings();
  head_ = add_table(*this, "lm_head",
                    config.tie_word_embeddings ? embeddings : torch::empty_like(embeddings));
}

void Model::randomize() {
  const torch::NoGradGuard no_grad;
  for (const auto& item : named_parameters()) {
    const bool is_tied_head = config_.tie_word_embeddings && item.key() == "lm_head.weight";
    if (item->dim() < 2 || is_tied_head) continue;
    // The 2 * n_layer projections that add to the residual stream share one's variance.
    const std::int64_t shares = item.key().ends_with("c_proj.weight") ? 2 * config_.n_layer : 1;
    item->normal_(0, config_.initializer_range / std::sqrt(shares));
  }
}

std::vector<Tensor> Model::distinct_parameters() const {
  return config_.tie_word_embeddings ? transformer_->parameters() : parameters();
}

Tensor Model::token_losses(const Tensor& tokens) const {
  const Tensor inputs = tokens.slice(1, 0, -1);
  const Tensor targets = tokens.slice(1, 1).reshape({-1, 1});
  const Tensor logits = padded_logits(transformer_->forward(inputs), head_);
  // Under autocast, cross_entropy_loss would copy every log-probability to float32 to pick these.
  const Tensor picked = logits.log_softmax(1, logits.scalar_type()).gather(1, targets);
  return -picked.flatten().to(torch::kFloat);
}

}  // namespace gpt2
