#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

namespace fashion {

/// From images of shape [N, 1, 28, 28] to the logits of ten classes.
inline torch::nn::Sequential make_conv_net() {
  namespace nn = torch::nn;
  nn::Sequential net;
  for (const auto& [in, out] : {std::pair(1, 16), std::pair(16, 32)}) {
    net->push_back(nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1).bias(false)));
    net->push_back(nn::BatchNorm2d(out));
    net->push_back(nn::ReLU());
    net->push_back(nn::MaxPool2d(2));
  }
  net->push_back(nn::Flatten());
  net->push_back(nn::Linear(32 * 7 * 7, 128));
  net->push_back(nn::ReLU());
  net->push_back(nn::Dropout(0.2));
  net->push_back(nn::Linear(128, 10));
  return net;
}

}  // namespace fashion
