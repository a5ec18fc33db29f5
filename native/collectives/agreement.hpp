// Whether the ranks' calls make one collective, and what it then gives each rank.
//
// The verdict follows from the records alone, so whoever reads them reaches the same one.
#pragma once

#include "collectives/record.hpp"
#include "job/operation.hpp"

namespace rankmesh {

using Records = std::span<const Record>;

Failure agree(Records records);  // These two in turn:
bool do_calls_match(Records records);
Failure check_joins(Records records);  // Whether what is sent is what `out` and the counts expect.

bool are_joins_quadratic(Records records);
bool check_join(Records records, int rank);  // One rank's part of `check_joins`.
// Whether ranks that all have this record surely agree. It may also be false if they do.
bool matches_itself(const Record& record);

// The rest hold for records that agree, and for kinds that only move data.

// What `sender` adds to `receiver`'s result, along the join axis.
i64 joined_length(const Record& sender, int receiver);
// Sets the dtype and shape of `rank`'s result. False if it gets none.
bool find_result_spec(Records records, int rank, Array& result);

}  // namespace rankmesh
