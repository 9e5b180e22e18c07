#include "pass.hpp"

namespace limber::cuda {

extern "C" __global__ void __launch_bounds__(kThreads) limber_weighted_sum(const Pass pass) {
  __shared__ double gradient[kThreads];
  __shared__ double result[kThreads];
  const unsigned thread = threadIdx.x;
  const Squares own = run_thread(pass, blockIdx.x, thread);
  gradient[thread] = own.gradient;
  result[thread] = own.result;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) {
      gradient[thread] += gradient[thread + half];
      result[thread] += result[thread + half];
    }
  }
  if (thread == 0) finish_block(pass, blockIdx.x, {gradient[0], result[0]});
}

}  // namespace limber::cuda
