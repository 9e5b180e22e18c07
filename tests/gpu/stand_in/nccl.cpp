// Stands in for libnccl.so.2. Ranks exchange files in a folder that the id names. As with NCCL, a
// lost peer raises no error: it stalls the stream until the communicator is aborted, and a peer
// that aborts may end a sum with wrong values.

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cuda/pass.hpp"
#include "streams.hpp"

using limber::test::expect;
using limber::test::lock_device;

struct ncclComm {
  std::filesystem::path folder;
  int rank = 0;
  int size = 0;
  bool blocking = true;
  int operations = 0;
  int polls_left = 0;
  std::function<bool()> in_progress;  ///< Returns whether the call has now ended.
  bool finalized = false;
  bool aborted = false;
  bool freed = false;
  bool cut_short = false;
  std::vector<double> last_doubles;

  [[nodiscard]] std::filesystem::path part(int operation, int from) const {
    return folder / (std::to_string(operation) + "." + std::to_string(from));
  }

  /// Offers this rank's part, and returns whether every rank has.
  bool meet(int operation, const void* data, std::size_t bytes) const {
    if (!exists(part(operation, rank))) {
      std::ofstream(part(-1, rank))
          .write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
      rename(part(-1, rank), part(operation, rank));
    }
    for (int other = 0; other < size; ++other) {
      if (!exists(part(operation, other))) return false;
    }
    return true;
  }

  ncclResult_t begin(std::function<bool()> call) {
    if (blocking) {
      while (!call()) continue;
      return ncclSuccess;
    }
    in_progress = std::move(call);
    polls_left = 3;
    return ncclInProgress;
  }
};

namespace {

struct Sum {
  void* data;
  std::size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
};

// Kept after they are freed, so that a later use is caught.
std::vector<std::unique_ptr<ncclComm>> communicators;

template <class Element, class Add>
bool add_up(const Sum& sum, int operation, Add add) {
  const std::size_t bytes = sum.count * sizeof(Element);
  limber::test::expect_on_device(sum.data, bytes);
  if (!sum.comm->meet(operation, sum.data, bytes)) return false;
  auto* const total = static_cast<Element*>(sum.data);
  std::vector<Element> part(sum.count);
  for (int rank = 0; rank < sum.comm->size; ++rank) {
    expect(file_size(sum.comm->part(operation, rank)) == bytes, "ranks sum equal counts");
    std::ifstream(sum.comm->part(operation, rank))
        .read(reinterpret_cast<char*>(part.data()), static_cast<std::streamsize>(bytes));
    for (std::size_t i = 0; i < sum.count; ++i) {
      total[i] = rank == 0 ? part[i] : add(total[i], part[i]);
    }
  }
  return true;
}

bool run(const Sum& sum, int operation) {
  using namespace limber::cuda;
  ncclComm& comm = *sum.comm;
  const std::span doubles(static_cast<double*>(sum.data), sum.type == ncclFloat64 ? sum.count : 0);
  if (comm.aborted) {
    for (double& value : doubles) value *= comm.size;  // which looks like a result
    return true;
  }
  comm.cut_short = comm.cut_short || (limber_stand_in()->peer_aborts && doubles.empty());
  if (comm.cut_short) {
    comm.last_doubles.resize(doubles.size());
    std::ranges::copy(comm.last_doubles, doubles.begin());
    return true;
  }
  if (sum.type == ncclFloat32) return add_up<float>(sum, operation, std::plus());
  if (sum.type == ncclFloat64) {
    if (!add_up<double>(sum, operation, std::plus())) return false;
    comm.last_doubles.assign(doubles.begin(), doubles.end());
    return true;
  }
  expect(sum.type == ncclBfloat16, "the type is one that the stand-in knows");
  return add_up<std::uint16_t>(sum, operation, [](std::uint16_t left, std::uint16_t right) {
    return to_bfloat16(from_bfloat16(left) + from_bfloat16(right));
  });
}

auto enter(ncclComm_t comm) {
  auto lock = lock_device();
  expect(comm != nullptr && !comm->freed, "a communicator is not used once it is freed");
  return lock;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclInvalidUsage) return "invalid usage";
  return result == ncclRemoteError ? "remote process exited" : "another error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::string folder = std::filesystem::temp_directory_path() / "nccl-XXXXXX";
  if (folder.size() + 1 >= sizeof(id->internal) || mkdtemp(folder.data()) == nullptr) {
    return ncclSystemError;
  }
  *id = {};
  folder.copy(id->internal + 1, folder.size());  // after a zero, since an id is not text
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const auto lock = lock_device();
  limber::test::expect_context();  // or NCCL takes GPU 0
  expect(config->magic == 0xcafebeef, "the config is initialised");
  ncclComm* const made = communicators.emplace_back(std::make_unique<ncclComm>()).get();
  *made = {
      .folder = id.internal + 1, .rank = rank, .size = size, .blocking = config->blocking != 0};
  *comm = made;
  return made->begin([made] { return made->meet(0, "", 0); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto lock = enter(comm);
  limber::test::StandIn& controls = *limber_stand_in();
  if (const int error = controls.state_error) return static_cast<ncclResult_t>(error);
  *state = static_cast<ncclResult_t>(controls.async_error.load());
  if (*state != ncclSuccess || !comm->in_progress) return ncclSuccess;
  if (comm->polls_left-- > 0 || controls.stuck_in_progress || !comm->in_progress()) {
    ++controls.in_progress_answers;
    *state = ncclInProgress;
  } else {
    comm->in_progress = {};
  }
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* send, void* receive, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const auto lock = enter(comm);
  expect(send == receive && op == ncclSum, "the stand-in only sums in place");
  expect(!comm->in_progress && !comm->finalized, "a collective finds the communicator ready");
  if (const int error = limber_stand_in()->call_error) return static_cast<ncclResult_t>(error);
  ++limber_stand_in()->sums;
  limber::test::reserve(stream, true);
  return comm->begin([stream, sum = Sum{receive, count, type, comm}] {
    limber::test::reserve(stream, false);
    limber::test::enqueue(
        stream, [sum, operation = ++sum.comm->operations] { return run(sum, operation); });
    return true;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const auto lock = enter(comm);
  expect(!comm->in_progress, "a communicator is finalized when it is ready");
  ++limber_stand_in()->finalizes;
  return comm->begin([comm, operation = ++comm->operations] {
    return comm->finalized = comm->meet(operation, "", 0);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto lock = enter(comm);
  expect(comm->finalized, "a communicator is finalized before it is destroyed, or that may hang");
  comm->freed = true;
  ++limber_stand_in()->destroys;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  auto lock = enter(comm);
  expect(!comm->blocking, "only a non-blocking communicator is safe to abort");
  comm->aborted = comm->freed = true;
  if (comm->in_progress) comm->in_progress();  // which frees its stream
  ++limber_stand_in()->aborts;
  lock.unlock();
  limber_stand_in()->abort_blocks.wait(true);
  return ncclSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
