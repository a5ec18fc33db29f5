#include "collectives/selection.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

using enum Algorithm;

constexpr u32 bit(Kind kind) { return 1u << int(kind); }
constexpr u32 kAllReduce = bit(Kind::all_reduce), kReduce = bit(Kind::reduce);
constexpr u32 kScans = bit(Kind::scan) | bit(Kind::exclusive_scan);
constexpr u32 kReduceScatter = bit(Kind::reduce_scatter);
constexpr u32 kBroadcast = bit(Kind::broadcast), kScatter = bit(Kind::scatter);
constexpr u32 kGather = bit(Kind::gather), kAllGather = bit(Kind::all_gather);
constexpr u32 kAllToAll = bit(Kind::all_to_all);
constexpr u32 kMoves = kBroadcast | kScatter | kGather | kAllGather | kAllToAll;

// `few` ranks poll each other, and `many` arrive through a tree. Both have a core each.
// Ranks that are `sharing` cores use the tree too.
enum Ranks : u8 { kOne = 1, kTwo = 2, kFew = 4, kMany = 8, kSharing = 16, kAnyRanks = 31 };

// What a row's size counts.
enum class Unit : u8 {
  bytes,
  bytes_per_rank,
  bytes_of_all_ranks,
  bytes_of_further_ranks,  // Beyond two: what one_shot reads, and two_shot saves.
  chunks,
  cached,  // As long as the results fit the cache.
  any,
};

struct Row {
  u32 kinds;
  int ranks;
  i64 most;
  Unit unit;
  Algorithm algorithm;
};

// A call takes the first row that it fits, by the size of its `x`, and whose algorithm can run it.
// clang-format off
constexpr Row kTable[] = {
  {kAllReduce | kReduceScatter | kScans, kSharing, 32 * kKiB, Unit::bytes, shared_result},
  {kAllReduce | kReduceScatter | kScans, kMany, 128, Unit::bytes, shared_result},
  {kAllReduce | kReduceScatter | kScans, kMany, 32 * kKiB, Unit::bytes_of_all_ranks, shared_result},
  {kAllReduce, kTwo, 1, Unit::chunks, one_shot},
  {kAllReduce, kTwo, 0, Unit::cached, pairwise},
  {kAllReduce | kReduce, kOne | kTwo, 0, Unit::any, one_shot},
  {kAllReduce | kReduce, kFew | kMany, 24 * kKiB, Unit::bytes_of_further_ranks, one_shot},
  {kReduce, kSharing, 32 * kKiB, Unit::bytes, one_shot},
  {kAllReduce | kReduce | kReduceScatter, kAnyRanks, 0, Unit::any, two_shot},
  {kScans, kAnyRanks, 0, Unit::any, one_shot},

  {kAllGather, kMany | kSharing, 256, Unit::bytes, shared_result},
  {kBroadcast | kScatter | kGather, kTwo, 12 * kMiB, Unit::bytes, pairwise},
  {kAllGather | kAllToAll, kTwo, 0, Unit::any, pairwise},
  {kBroadcast | kAllGather, kFew | kMany | kSharing, 0, Unit::any, staged},
  {kScatter | kAllToAll, kFew | kMany | kSharing, 32 * kKiB, Unit::bytes_per_rank, staged},
  {kGather, kFew | kMany | kSharing, 0, Unit::any, staged},
  {kMoves, kOne, 0, Unit::any, staged},
  {kMoves, kAnyRanks, 0, Unit::any, single_copy},
};
constexpr i64 kMostStagedMessage = 4 * kMiB;

// Where an algorithm works at all, for one that the settings force.
constexpr Row kAbilities[] = {
  {kAllReduce | kReduceScatter | kScans | kAllGather, kMany | kSharing, 0, Unit::any, shared_result},
  {kAllReduce | kReduce | kScans, kAnyRanks, 0, Unit::any, one_shot},
  {kAllReduce | kReduce | kReduceScatter, kAnyRanks, 0, Unit::any, two_shot},
  {kAllReduce | kMoves, kTwo, 0, Unit::any, pairwise},
  {kMoves, kAnyRanks, 0, Unit::any, staged},
  {kMoves, kAnyRanks & ~kOne, 0, Unit::any, single_copy},
};
// clang-format on

Ranks classify(Team& team) {
  if (team.size() <= 2) return team.size() == 1 ? kOne : kTwo;
  if (team.tuning().oversubscribed) return kSharing;
  return team.collectives().staging.uses_tree() ? kMany : kFew;
}

i64 most_bytes(const Row& row, Team& team) {
  switch (row.unit) {
    case Unit::bytes:
      return row.most;
    case Unit::bytes_per_rank:
      return row.most * team.size();
    case Unit::bytes_of_all_ranks:
      return row.most / team.size();
    case Unit::bytes_of_further_ranks:
      return row.most / (team.size() - 2);
    case Unit::chunks:
      return row.most * team.tuning().chunk_bytes;
    case Unit::cached:
      return team.process().segment().most_cached_bytes() / team.size();
    default:
      return INT64_MAX;
  }
}

}  // namespace

void Selector::open(Team& team) {
  span_ = team.span();
  size_ = team.size();
  chunk_ = team.tuning().chunk_bytes;
  const Ranks ranks = classify(team);
  const auto add = [&](const Row& row) {
    for (int kind = 0; row.ranks & ranks && kind < std::ssize(rules_); ++kind) {
      if (row.kinds >> kind & 1) rules_[kind].push_back({most_bytes(row, team), row.algorithm});
    }
  };
  for (const Row& row : kAbilities) {
    if (row.algorithm == team.tuning().forced) add(row);
  }
  for (const Row& row : kTable) add(row);
  common_chunk_ = team.collectives().staging.common_chunk();
}

bool Selector::can_share_result(const Call& call, i64 bytes) const {
  const Array& x = call.x;
  if (!x || bytes > common_chunk_) return false;
  if (call.kind == Kind::all_gather)
    return x.is_outermost(call.join_axis) && bytes * size_ <= chunk_;
  if (call.kind == Kind::all_reduce || call.kind == Kind::reduce_scatter) {
    return x.is_outermost(call.axis) &&
           x.count() * kItemsize[int(folded_dtype(x.dtype, call.op))] <= chunk_;
  }
  // Each result of a scan is made from the one before, which must not have been rounded or divided.
  return call.op != Op::mean && x.dtype != Dtype::float16 && x.dtype != Dtype::bfloat16 &&
         bytes * size_ <= chunk_;
}

// Each takes one step.
Algorithm Selector::choose_across_hosts(const Call& call, i64 bytes) const {
  if (bytes > span_->most_bytes(call)) return automatic;
  if (span_->folds_by_host(call)) return host_fold;
  const u32 kind = bit(call.kind);
  if (kind & (kAllReduce | kReduce | kScans)) return one_shot;
  return kind & kReduceScatter ? two_shot : kind & kMoves ? staged : automatic;
}

Algorithm Selector::choose_for_message(i64 bytes, Algorithm forced) {
  if (forced == staged || forced == single_copy) return forced;
  return bytes > kMostStagedMessage ? single_copy : staged;
}

}  // namespace rankmesh
