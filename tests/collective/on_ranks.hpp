#pragma once

#include "limber/collective/internal/control_plane.hpp"
#include "support/cluster.hpp"

namespace limber::test {

inline testing::AssertionResult on_ranks(int size, const std::function<void(ControlPlane&)>& body) {
  const Scratch directory;
  return Cluster(size, directory.path(),
                 [&](int rank) {
                   ControlPlane plane({.rank = rank, .size = size, .directory = directory.path()},
                                      {});
                   body(plane);
                   plane.barrier("the end");
                   return 0;
                 })
      .all_exit_with(0);
}

}  // namespace limber::test
