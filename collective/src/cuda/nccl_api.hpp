#pragma once

#include <nccl.h>

#define LIMBER_NCCL_CALLS(X) \
  X(ncclGetErrorString)      \
  X(ncclGetLastError)        \
  X(ncclGetUniqueId)         \
  X(ncclCommInitRankConfig)  \
  X(ncclCommGetAsyncError)   \
  X(ncclCommFinalize)        \
  X(ncclCommDestroy)         \
  X(ncclCommAbort)           \
  X(ncclAllReduce)

namespace limber::cuda {

struct NcclApi {
#define LIMBER_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  LIMBER_NCCL_CALLS(LIMBER_MEMBER)
#undef LIMBER_MEMBER

  /// Loads NCCL, or uses the one that the program has. Throws a UsageError if there is none.
  NcclApi();
};

}  // namespace limber::cuda
