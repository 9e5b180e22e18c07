#pragma once

// The parts of a training step. None of them makes the host wait for a GPU.

#include <torch/optim/adamw.h>

#include <limber/limber.hpp>
#include <string_view>

#include "model.hpp"
#include "token_file.hpp"

namespace gpt2 {

/// The host for "cpu", and this rank's GPU for "cuda".
torch::Device choose_device(limber::Job& job, std::string_view name);

/// Tokens of shape [N, T + 1], in one copy.
torch::Tensor to_device(const Sequences& batch, torch::Device device);

/// The mean loss, under bf16 autocast on a GPU.
torch::Tensor training_loss(const Model& model, const torch::Tensor& tokens);

/// Decays the matrices, but not the biases and the norms' gains.
torch::optim::AdamW make_optimizer(const Model& model, double learning_rate);

/// Scales the gradients down to a norm of at most 1.
void clip_gradients(const torch::optim::Optimizer& optimizer);

}  // namespace gpt2
