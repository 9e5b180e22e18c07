#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "limber/collective/internal/control_plane.hpp"
#include "shared_memory.hpp"

namespace limber {

/// Sums buffers between memory domains, through Gloo.
///
/// Gloo's calls cannot be interrupted and do not always notice a lost peer, so they run on a thread
/// that is abandoned when the control plane reports a failure. Shutting its sockets then ends it.
class GlooRing {
 public:
  /// Collective over the whole group. Only `members` may call sum().
  GlooRing(ControlPlane& plane, const std::vector<int>& members);
  GlooRing(const GlooRing&) = delete;
  GlooRing& operator=(const GlooRing&) = delete;
  ~GlooRing();

  /// In place. `owner` keeps `values` alive for a call that has to be abandoned. Members that name
  /// different buffers exchange nothing, and the control plane reports them.
  void sum(OperationId operation, std::uint32_t buffer_id, std::span<float> values,
           const Mapping& owner);

 private:
  class Context;
  struct Worker;

  struct Link {
    int rank = 0;
    Descriptor socket;  // a duplicate, since Gloo may close its own at any time
  };

  void run(OperationId operation, std::string_view tag, std::function<void()> call);
  void await(OperationId operation, std::string_view tag, const std::future<void>& done);
  [[nodiscard]] std::optional<int> unanswering_rank() const;
  void close_worker();
  void shut_links() const;

  ControlPlane& plane_;
  std::shared_ptr<Context> context_;
  std::vector<Link> links_;  // listening sockets at first
  bool connected_ = false;
  std::shared_ptr<Worker> worker_;
  std::thread thread_;
  bool abandoned_ = false;
};

}  // namespace limber
