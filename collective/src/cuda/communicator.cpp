#include "communicator.hpp"

#include <cstdlib>
#include <utility>

#include "control/stall_detector.hpp"
#include "limber/base/internal/check.hpp"
#include "nccl_api.hpp"

namespace limber::cuda {
namespace {

constexpr std::string_view kConnectTag = "the start of NCCL";
// For the peers to finalize too. After it the communicator is aborted, which loses nothing.
constexpr Seconds kFinalizePatience{2};
// An abort ends the kernels first, and may then wait for a lost peer's sockets or for the device.
constexpr Seconds kAbortPatience{2};

bool is_error(int result) {
  return result != ncclSuccess && result != ncclInProgress;
}

ncclDataType_t nccl_type(Summand::Type type) {
  if (type == Summand::Type::kBfloat16) return ncclBfloat16;
  return type == Summand::Type::kFloat ? ncclFloat32 : ncclFloat64;
}

}  // namespace

Communicator::Communicator(ControlPlane& plane, const Context& context)
    : plane_(plane), context_(context), api_(std::make_unique<NcclApi>()), activity_(kConnectTag) {
  if (const char* blocking = std::getenv("NCCL_COMM_BLOCKING")) {
    require(std::strtol(blocking, nullptr, 0) == 0, "NCCL_COMM_BLOCKING", blocking,
            "be 0 or unset: a blocking communicator cannot be aborted when a peer is lost");
  }
  watchdog_ = std::thread([this] { watch(); });
}

Communicator::~Communicator() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  closed_.notify_all();
  watchdog_.join();

  if (handle_ != nullptr && !plane_.failed()) finalize();
  begin_abort();
  if (!aborter_.joinable()) return;
  aborted_.wait_for(kAbortPatience) == std::future_status::ready ? aborter_.join()
                                                                 : aborter_.detach();
}

void Communicator::finalize() {
  const Context::Scope scope(context_);
  const auto reads = [this](ncclResult_t wanted) {
    ncclResult_t state = ncclSuccess;
    return api_->ncclCommGetAsyncError(handle_, &state) == ncclSuccess && state == wanted;
  };
  if (!reads(ncclSuccess) || is_error(api_->ncclCommFinalize(handle_))) return;
  const auto deadline = deadline_after(kFinalizePatience);
  for (Backoff backoff; reads(ncclInProgress) && Clock::now() < deadline;) backoff.pause();
  if (reads(ncclSuccess)) api_->ncclCommDestroy(std::exchange(handle_, nullptr));
}

bool Communicator::connect() {
  const Context::Scope scope(context_);
  ncclUniqueId id{};
  if (const std::scoped_lock lock(mutex_); plane_.rank() == 0) report(api_->ncclGetUniqueId(&id));
  if (plane_.failed()) return false;
  id = detail::from_bytes<ncclUniqueId>(
      plane_.broadcast(std::string(kConnectTag), detail::to_bytes(id)));

  operation_ = plane_.enter(Lane::kGradients);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  {
    const std::scoped_lock lock(mutex_);
    report(api_->ncclCommInitRankConfig(&handle_, plane_.size(), id, plane_.rank(), &config));
  }
  if (!await([] { return true; })) return false;
  const std::scoped_lock lock(mutex_);
  activity_ = kReductionTag;
  return true;
}

bool Communicator::queue_sum(const Summand& summand, CUstream stream) {
  operation_ = plane_.enter(Lane::kGradients);
  if (const std::scoped_lock lock(mutex_); handle_ != nullptr) {
    const Context::Scope scope(context_);
    report(api_->ncclAllReduce(summand.data, summand.data, summand.count, nccl_type(summand.type),
                               ncclSum, handle_, stream));
  }
  return await([] { return true; });
}

bool Communicator::wait_for(CUstream stream) {
  return await([&] { return context_.done(stream); });
}

// Until `condition` holds and NCCL has nothing in progress. The watch gives it its deadline.
bool Communicator::await(const std::function<bool()>& condition) {
  WaitWatch watch(plane_, operation_, activity_);
  for (Backoff backoff;; backoff.pause()) {
    const bool holds = condition();
    // Polled after the condition: an abort, here or on a peer, also ends the kernels, with rubbish
    // as their result.
    {
      const std::scoped_lock lock(mutex_);
      const int state = poll();
      if (is_error(state)) return false;
      if (holds && state == ncclSuccess) return true;
    }
    watch.note_still_waiting();
  }
}

// An error means that the group has failed, and that the abort has begun.
int Communicator::poll() {
  ncclResult_t state = ncclSuccess;
  if (handle_ != nullptr) {
    const ncclResult_t call = api_->ncclCommGetAsyncError(handle_, &state);
    report(call == ncclSuccess ? state : call);
  }
  if (!plane_.failed()) return state;
  begin_abort();
  return ncclInternalError;
}

void Communicator::report(int result) {
  if (!is_error(result) || plane_.failed()) return;
  const char* const detail = api_->ncclGetLastError(nullptr);
  // No restart mends this one.
  const bool misuse = result == ncclInvalidUsage && activity_ == kConnectTag;
  plane_.fail({misuse ? GroupFailure::Kind::kBadLaunch : GroupFailure::Kind::kPeerLost,
               fmt::format("NCCL failed on rank {} (GPU {}) in {}: {}{}{}{}", plane_.rank(),
                           context_.index(), activity_,
                           api_->ncclGetErrorString(static_cast<ncclResult_t>(result)),
                           detail != nullptr && *detail != '\0' ? "; " : "",
                           detail != nullptr ? detail : "",
                           misuse ? "; each replica needs a GPU of its own" : "")});
}

// On a thread that needs nothing of this object, so that no save waits for it, nor the exit long.
void Communicator::begin_abort() {
  if (handle_ == nullptr) return;
  std::packaged_task<void()> abort([context = context_.shared_from_this(),
                                    call = api_->ncclCommAbort,
                                    handle = std::exchange(handle_, nullptr)] {
    const Context::Scope scope(*context);
    call(handle);
  });
  aborted_ = abort.get_future();
  aborter_ = std::thread(std::move(abort));
}

void Communicator::watch() {
  std::unique_lock lock(mutex_);
  while (!closed_.wait_for(lock, WaitWatch::kInterval, [this] { return closing_; })) {
    poll();
  }
}

}  // namespace limber::cuda
