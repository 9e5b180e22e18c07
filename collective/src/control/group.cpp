#include "limber/collective/group.hpp"

#include <algorithm>
#include <boost/core/demangle.hpp>

#include "limber/base/internal/check.hpp"
#include "limber/collective/internal/control_plane.hpp"

namespace limber {

bool detail::is_done(const Operation& operation) {
  return operation.done;
}

std::string detail::wait_for(ControlPlane& plane, const Operation& operation) {
  return plane.wait(operation);
}

int Group::rank() const {
  return plane_->rank();
}

int Group::size() const {
  return plane_->size();
}

int Group::num_nodes() const {
  return plane_->num_nodes();
}

int Group::local_rank() const {
  const std::vector<int>& neighbours = plane_->neighbours();
  return static_cast<int>(std::ranges::find(neighbours, rank()) - neighbours.begin());
}

void Group::barrier() {
  plane_->barrier("a barrier");
}

std::string Group::broadcast_bytes(std::string bytes, int root, const std::type_info& type) {
  require(root >= 0 && root < size(), "root", root, "be a rank of the group");
  return plane_->broadcast(
      fmt::format("a broadcast of {} from rank {}", boost::core::demangle(type.name()), root),
      std::move(bytes), root);
}

std::vector<std::string> Group::allgather_bytes(std::string_view bytes,
                                                const std::type_info& type) {
  return plane_->allgather("an allgather of " + boost::core::demangle(type.name()), bytes);
}

std::shared_ptr<const detail::Operation> Group::start_allreduce(std::string bytes,
                                                                const std::type_info& type,
                                                                const std::type_info& op,
                                                                detail::Combine combine) {
  std::string tag =
      fmt::format("an allreduce of {} bytes of {} with {}", bytes.size(),
                  boost::core::demangle(type.name()), boost::core::demangle(op.name()));
  return plane_->start(Lane::kCalls, std::move(tag), std::move(bytes), std::move(combine));
}

}  // namespace limber
