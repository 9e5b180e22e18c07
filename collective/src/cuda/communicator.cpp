#include "communicator.hpp"

#include <cstdlib>
#include <utility>

#include "limber/base/internal/check.hpp"
#include "limber/collective/internal/reducer.hpp"
#include "nccl_api.hpp"

namespace limber::cuda {
namespace {

constexpr std::string_view kConnectTag = "the start of NCCL";
// For the peers to finalize too. After it the communicator is aborted, which loses nothing.
constexpr Seconds kFinalizePatience{2};

bool is_error(int result) {
  return result != ncclSuccess && result != ncclInProgress;
}

ncclDataType_t nccl_type(Summand::Type type) {
  if (type == Summand::Type::kBfloat16) return ncclBfloat16;
  return type == Summand::Type::kFloat ? ncclFloat32 : ncclFloat64;
}

}  // namespace

Communicator::Communicator(ControlPlane& plane, const Context& context)
    : plane_(plane), context_(context), api_(std::make_unique<NcclApi>()) {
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

  const Context::Scope scope(context_);
  if (!plane_.failed() && state() == ncclSuccess && !is_error(api_->ncclCommFinalize(handle_))) {
    const auto deadline = deadline_after(kFinalizePatience);
    Backoff backoff;
    while (state() == ncclInProgress && Clock::now() < deadline) backoff.pause();
    if (state() == ncclSuccess) api_->ncclCommDestroy(std::exchange(handle_, nullptr));
  }
  abort();
}

bool Communicator::connect() {
  const Context::Scope scope(context_);
  ncclUniqueId id{};
  if (plane_.rank() == 0) report(api_->ncclGetUniqueId(&id), kConnectTag);
  if (plane_.failed()) return false;
  id = detail::from_bytes<ncclUniqueId>(
      plane_.broadcast(std::string(kConnectTag), detail::to_bytes(id)));

  operation_ = plane_.enter(Lane::kGradients);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  {
    const std::scoped_lock lock(mutex_);
    report(api_->ncclCommInitRankConfig(&handle_, plane_.size(), id, plane_.rank(), &config),
           kConnectTag);
  }
  return await(kConnectTag, [] { return true; });
}

bool Communicator::queue_sum(const Summand& summand, CUstream stream) {
  operation_ = plane_.enter(Lane::kGradients);
  ncclResult_t result = ncclSuccess;
  if (const std::scoped_lock lock(mutex_); handle_ != nullptr) {
    const Context::Scope scope(context_);
    result = api_->ncclAllReduce(summand.data, summand.data, summand.count, nccl_type(summand.type),
                                 ncclSum, handle_, stream);
    report(result, kReductionTag);
  }
  // The communicator's state need not show that a call was refused.
  if (is_error(result)) abort();
  return await(kReductionTag, [] { return true; });
}

bool Communicator::wait_for(CUstream stream) {
  return await(kReductionTag, [&] { return context_.done(stream); });
}

// Until `condition` holds and NCCL has nothing in progress. The watch gives it its deadline.
bool Communicator::await(std::string_view tag, const std::function<bool()>& condition) {
  WaitWatch watch(plane_, operation_, tag);
  for (Backoff backoff;; backoff.pause()) {
    const bool holds = condition();
    // Both are read after the condition: an abort, here or on a peer, also ends the kernels, with
    // rubbish as their result.
    const int result = state();
    if (plane_.failed() || is_error(result)) {
      const std::scoped_lock lock(mutex_);
      report(result, tag);
      break;
    }
    if (holds && result == ncclSuccess) return true;
    watch.note_still_waiting();
  }
  abort();
  return false;
}

// An aborted communicator reads as an error.
int Communicator::state() {
  const std::scoped_lock lock(mutex_);
  if (handle_ == nullptr) return ncclInternalError;
  ncclResult_t state = ncclSuccess;
  const ncclResult_t call = api_->ncclCommGetAsyncError(handle_, &state);
  return call == ncclSuccess ? state : call;
}

void Communicator::report(int result, std::string_view tag) {
  if (!is_error(result) || plane_.failed()) return;
  const char* const detail = api_->ncclGetLastError(nullptr);
  // No restart mends this one.
  const bool misuse = result == ncclInvalidUsage && tag == kConnectTag;
  plane_.fail({misuse ? GroupFailure::Kind::kBadLaunch : GroupFailure::Kind::kPeerLost,
               fmt::format("NCCL failed on rank {} (GPU {}) in {}: {}{}{}{}", plane_.rank(),
                           context_.index(), tag,
                           api_->ncclGetErrorString(static_cast<ncclResult_t>(result)),
                           detail != nullptr && *detail != '\0' ? "; " : "",
                           detail != nullptr ? detail : "",
                           misuse ? "; each replica needs a GPU of its own" : "")});
}

void Communicator::abort() {
  const std::scoped_lock lock(mutex_);
  if (handle_ == nullptr) return;
  const Context::Scope scope(context_);
  api_->ncclCommAbort(std::exchange(handle_, nullptr));
}

void Communicator::watch() {
  std::unique_lock lock(mutex_);
  while (!closed_.wait_for(lock, WaitWatch::kInterval, [this] { return closing_; })) {
    if (!plane_.failed()) continue;
    lock.unlock();
    abort();
    lock.lock();
  }
}

}  // namespace limber::cuda
