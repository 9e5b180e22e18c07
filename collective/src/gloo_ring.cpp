#include "gloo_ring.hpp"

#include <fmt/core.h>
#include <gloo/allreduce.h>
#include <gloo/context.h>
#include <gloo/math.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <future>

#include "limber/collective/internal/reducer.hpp"

namespace limber {

// A full mesh whose addresses travel over the control plane rather than through a store.
class GlooRing::Context : public gloo::Context {
 public:
  Context(int index, int count, const std::string& address, Seconds timeout)
      : gloo::Context(index, count) {
    setTimeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
    device_ = gloo::transport::tcp::CreateDevice(address.c_str());
    transportContext_ = device_->createContext(index, count);
    transportContext_->setTimeout(getTimeout());
  }

  // One address for each other member, in order, all of one length.
  std::string listen() {
    std::string addresses;
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::vector<char> address = transportContext_->createPair(peer)->address().bytes();
      addresses.append(address.begin(), address.end());
    }
    return addresses;
  }

  void connect(int peer, std::string_view its_addresses) {
    const std::size_t length = its_addresses.size() / (size - 1);
    const auto address = its_addresses.substr((rank < peer ? rank : rank - 1) * length, length);
    transportContext_->getPair(peer)->connect({address.begin(), address.end()});
  }
};

struct GlooRing::Worker {
  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [this] { return task.valid() || closed; });
      if (closed) return;
      std::packaged_task<void()> taken = std::move(task);
      lock.unlock();
      taken();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::packaged_task<void()> task;
  bool closed = false;
};

GlooRing::GlooRing(ControlPlane& plane, const std::vector<int>& members) : plane_(plane) {
  const auto index = static_cast<int>(std::ranges::find(members, plane.rank()) - members.begin());
  const auto count = static_cast<int>(members.size());
  const Roster& roster = plane.roster();
  if (index < count) {
    // The control plane's deadline comes first, because it can name the rank at fault.
    context_ = std::make_shared<Context>(index, count, roster.addresses.at(plane.rank()),
                                         2 * roster.timeouts.collective);
  }
  const auto addresses = plane.allgather("the set-up of Gloo", context_ ? context_->listen() : "");
  const OperationId operation = plane.enter(Lane::kGradients);
  if (!context_) return;
  worker_ = std::make_shared<Worker>();
  run(operation, [context = context_, addresses, members] {
    for (int peer = 0; peer < context->size; ++peer) {
      if (peer != context->rank) context->connect(peer, addresses.at(members[peer]));
    }
  });
}

GlooRing::~GlooRing() {
  close_worker();
}

void GlooRing::close_worker() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->closed = true;
  }
  worker_->changed.notify_one();
  abandoned_ ? thread_.detach() : thread_.join();
}

void GlooRing::sum(OperationId operation, std::span<float> values, const Mapping& owner) {
  run(operation, [context = context_, values, owner] {
    gloo::AllreduceOptions options(context);
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::RING);
    options.setOutput(values.data(), values.size());
    options.setReduceFunction([](void* sum, const void* left, const void* right, std::size_t n) {
      gloo::sum<float>(sum, left, right, n);
    });
    gloo::allreduce(options);
  });
}

void GlooRing::run(OperationId operation, std::function<void()> call) {
  if (abandoned_) plane_.raise();
  if (!thread_.joinable()) thread_ = std::thread(&Worker::serve, worker_);
  std::unique_lock lock(worker_->mutex);
  worker_->task = std::packaged_task<void()>(std::move(call));
  std::future<void> done = worker_->task.get_future();
  lock.unlock();
  worker_->changed.notify_one();

  WaitWatch watch(plane_, operation, kReductionTag);
  try {
    while (!plane_.failed() && done.wait_for(WaitWatch::kInterval) != std::future_status::ready) {
      watch.note_still_waiting();
    }
    if (done.wait_for(WaitWatch::kInterval) == std::future_status::ready) {
      done.get();
      return;
    }
  } catch (const std::exception& error) {
    // Gloo knows only an address. The control plane is probably about to name the rank.
    const auto deadline = deadline_after(Seconds(1));
    while (!plane_.failed() && Clock::now() < deadline) {
      std::this_thread::sleep_for(WaitWatch::kInterval);
    }
    plane_.fail(
        {GroupFailure::Kind::kPeerLost,
         fmt::format("rank {} lost its link to another node: {}", plane_.rank(), error.what())});
  }
  abandoned_ = true;
  close_worker();
  plane_.raise();
}

}  // namespace limber
