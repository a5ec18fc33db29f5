// Whether the ranks' calls make one collective, and what it then gives each rank.
//
// Every rank reads every record, and so reaches the same verdict without another exchange.
#pragma once

#include "collectives/record.hpp"
#include "job/operation.hpp"

namespace rankmesh {

using Records = std::span<const Record>;

Failure agree(Records records);

// The rest hold for records that agree, and for kinds that only move data.

// What `sender` adds to `receiver`'s result, along the join axis.
i64 joined_length(const Record& sender, int receiver);
// Sets the dtype and shape of `rank`'s result. False if it gets none.
bool find_result_spec(Records records, int rank, Array& result);

}  // namespace rankmesh
