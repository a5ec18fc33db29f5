// Finding the last of many ranks to arrive, and whether all have brought the same hash.
//
// Each "node" of the tree is a counter for up to eight children: first ranks that share a cache,
// then caches of one NUMA node, then those. A rank adds itself to its node. Only the last to come
// to a node goes on to its parent, so nobody waits within the tree, and a rank that has arrived
// need not run again for the others to finish.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "job/tuning.hpp"

namespace rankmesh {

class ArrivalTree {
 public:
  static constexpr int kMostChildren = 8;
  struct alignas(128) Node {
    std::atomic<u64> word;
  };
  struct Stop {
    int node, children;
  };

  // The nodes from `rank` up to the root. Their indices are below the number of ranks.
  static std::vector<Stop> find_path(std::span<const Place> places, int rank);

  void open(Node* nodes, std::vector<Stop> path) {
    nodes_ = nodes;
    path_ = std::move(path);
  }
  // Only for the last rank, which then sees what all have written: whether their hashes are equal.
  std::optional<bool> arrive(u64 hash);

 private:
  Node* nodes_ = nullptr;
  std::vector<Stop> path_;
};

}  // namespace rankmesh
