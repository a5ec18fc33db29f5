// A small collective, run on the spot with no operation, queue or lock.
//
// It puts in shared memory exactly what a Collective's first step would, so each rank may take
// either way. It finishes only if all ranks arrive soon, agree, and have little to send. Otherwise
// a Collective takes over from the step that it has opened.
#pragma once

#include "collectives/record.hpp"
#include "job/team.hpp"

namespace rankmesh {

enum class InlineOutcome { unsuited, opened, finished };

// What a Collective has as members of the same names.
struct InlineResult {
  Array out;
  Block block;
  std::vector<i64> counts;  // If they are wanted, the caller has made room for them.
};

// No other thread may issue a collective on the team meanwhile. An asynchronous call gives the
// peers less time, and keeps its core.
InlineOutcome run_inline(Team& team, const Call& call, InlineResult& result, bool is_async = false);

}  // namespace rankmesh
