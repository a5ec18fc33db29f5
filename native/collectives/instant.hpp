// A small collective on contiguous arrays, run on the spot with no operation, queue or lock.
//
// It puts in shared memory exactly what a Collective's first step would, so each rank may take
// either way. It finishes only if all ranks arrive soon with the very same record. Otherwise a
// Collective takes over from the step that it has opened.
#pragma once

#include "collectives/record.hpp"
#include "job/team.hpp"

namespace rankmesh {

enum class Instant { unsuited, opened, finished };

// No other thread may issue a collective on the team meanwhile.
Instant run_instantly(Team& team, const Call& call, const Array& out);

}  // namespace rankmesh
