#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <variant>
#include <vector>

#include "limber/collective/internal/control_plane.hpp"
#include "link/transport.hpp"
#include "rendezvous/assembly.hpp"
#include "stall_detector.hpp"

namespace limber {

/// The control plane's thread. It combines its children's contributions with its own, passes them
/// up, passes results and failures on, and watches its links' heartbeats.
class Tree {
 public:
  struct Callbacks {
    std::function<void(detail::Operation&)> completed;
    std::function<void(const GroupFailure&)> failed;
  };
  /// An operation to contribute to, or a frame to treat as if a child had sent it.
  using Request = std::variant<std::shared_ptr<detail::Operation>, Frame>;

  Tree(const GroupOptions& options, const Logger& log, Callbacks callbacks);
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;
  ~Tree();

  [[nodiscard]] const Roster& roster() const { return place_.roster; }

  /// Thread-safe.
  void submit(Request request);

 private:
  struct Pending {
    std::shared_ptr<detail::Operation> own;
    std::map<int, Frame> parts;  // by the child's rank
  };
  struct Peer {
    int rank = 0;
    int silent_ticks = 0;
  };

  void serve();
  bool take_requests();
  void handle(LinkEvent event);
  void handle(Frame frame);
  void combine_if_complete(OperationId id);
  void deliver(Frame result);
  void tick();
  void fail(const GroupFailure& failure);

  int rank_;
  Callbacks callbacks_;
  Transport transport_;
  TreePlace place_;
  StallDetector stalls_;
  std::map<LinkId, Peer> peers_;
  std::map<OperationId, Pending> pending_;
  bool failed_ = false;

  std::mutex mutex_;
  std::vector<Request> requests_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace limber
