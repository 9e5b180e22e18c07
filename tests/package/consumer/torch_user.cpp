// Links and loads the adapter with LibTorch, without the half minute that a model takes to compile.

#include <torch/version.h>

#include <limber/torch.hpp>

int main() {
  const volatile auto update = &limber::TorchModel::update;
  return update != nullptr && TORCH_VERSION_MAJOR >= 1 ? 0 : 1;
}
