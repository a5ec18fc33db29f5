// The choices that all members of a communicator must make alike. Its first member makes them.
#pragma once

#include "platform/system.hpp"

namespace rankmesh {

// collectives/selection.cpp says when each is used. The names are those of the `algorithm` setting.
enum class Algorithm : u8 {
  automatic,
  one_shot,
  shared_result,
  two_shot,
  pairwise,
  staged,
  single_copy,
  host_fold,  // Only across hosts, where no setting forces any.
};

// Where a process runs. Each counts from 1, and 0 is unknown or several.
struct Place {
  u16 node, cache;  // Its NUMA node, and its last-level cache.
  auto operator<=>(const Place&) const = default;
};

// A machine to assume in place of the real one, with the job's slots on its cores in order.
struct AssumedTopology {
  u16 caches_per_node, cores_per_cache;  // Zero to assume none.
};

struct Tuning {
  i64 chunk_bytes;
  bool oversubscribed;
  Algorithm forced;
  AssumedTopology topology;
};

}  // namespace rankmesh
