#include "collectives/arrival_tree.hpp"

#include <algorithm>

namespace rankmesh {

std::vector<ArrivalTree::Stop> ArrivalTree::find_path(std::span<const Place> places, int rank) {
  struct Subtree {
    Place place;
    bool has_rank;
  };
  std::vector<Subtree> level;
  for (const Place& place : places) level.push_back({place, int(level.size()) == rank});
  std::ranges::stable_sort(level, {}, &Subtree::place);

  std::vector<Stop> path;
  int nodes = 0;
  // Gives the subtrees of each place parents, as evenly as can be. False if none needed one.
  const auto add_level = [&] {
    std::vector<Subtree> parents;
    for (auto first = level.begin(); first != level.end();) {
      const auto alike = std::ranges::upper_bound(level, first->place, {}, &Subtree::place) - first;
      const int children = int(divide_up(alike, divide_up(alike, kMostChildren)));
      parents.push_back(
          {first->place, std::ranges::any_of(first, first + children, &Subtree::has_rank)});
      if (children > 1 && parents.back().has_rank) path.push_back({nodes, children});
      nodes += children > 1;
      first += children;
    }
    std::swap(level, parents);
    return level.size() < parents.size();
  };
  for (u16 Place::* const merged : {&Place::cache, &Place::node}) {
    while (add_level()) continue;
    for (Subtree& subtree : level) subtree.place.*merged = 0;
  }
  while (add_level()) continue;
  return path;
}

// A word has the count of arrivals, the count of those whose subtrees differ, and the hashes' sum.
std::optional<bool> ArrivalTree::arrive(u64 hash) {
  constexpr u64 kCountMask = 15, kDiffers = 16;
  const u64 alike = hash << 8 | 1;
  bool is_uniform = true;
  for (const auto [node, children] : path_) {
    std::atomic<u64>& word = nodes_[node].word;
    const u64 own = is_uniform ? alike : alike + kDiffers;
    const u64 sum = word.fetch_add(own, std::memory_order_acq_rel) + own;
    if ((sum & kCountMask) != u64(children)) return std::nullopt;
    word.store(0, std::memory_order_relaxed);  // Nobody returns before this rank lets them.
    is_uniform = sum == alike * children;
  }
  return is_uniform;
}

}  // namespace rankmesh
