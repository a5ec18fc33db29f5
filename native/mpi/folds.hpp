// Small reductions for which the core has no kernel. Each rank that is due the result gets every
// rank's terms in one exchange, and folds them itself. `_by_exchange` in
// rankmesh/MPI/collectives/reductions.py says when, and makes the same exchange.
#pragma once

#include "mpi/buffers.hpp"
#include "mpi/comm.hpp"

namespace rankmesh::mpi {

struct Terms {
  const Buffer& target;
  const Region &x, &out;  // The second has no type on a rank that gets no result.
};

// False to decline. `kind` is all_reduce or reduce, and `op` an operation's state.
bool start_fold(const Comm& comm, Kind kind, int root, nb::handle op, Terms terms,
                Invocation& invocation);

}  // namespace rankmesh::mpi
