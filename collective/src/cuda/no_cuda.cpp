#include "limber/collective/internal/gpu.hpp"

namespace limber {

std::unique_ptr<Gpu> open_gpu(ControlPlane& /*plane*/, int /*wanted*/) {
  throw UsageError(
      "a GPU was asked for, but this Limber was built without CUDA; build it with LIMBER_CUDA=ON "
      "where the CUDA toolkit and NCCL's header are installed");
}

}  // namespace limber
