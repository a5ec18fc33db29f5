"""Steps that every rank makes with `reduce`, and without compression.

Nothing then has to be copied aside until a bucket is full, so such a step is an all_reduce of the
tree. The ranks first find out whether all have one, with the keys, shapes and dtypes of a step that
the buckets have accepted. If not, they go on with the buckets, which name any difference.
"""

from typing import Any

from rankmesh._native import Family, Kind
from rankmesh.buffers.ops import OPS_BY_NAME
from rankmesh.comm import validation
from rankmesh.comm.base import Base
from rankmesh.core.methods import planned
from rankmesh.core.plans import Plan
from rankmesh.diagnostics.calls import Purpose


@planned(Family.arrays, kind=Kind.all_reduce, purpose=Purpose.ARRAYS, knows_tree=True)
def _reduce_known(comm: Base, x: Any, op: str, counts: int, tag: int | None) -> Plan:
    """NotImplemented unless every rank's `x` has the digest `tag`. With None it gives that digest.

    `counts` is the most bytes in a bucket. Native code knows these two by their names.
    """
    return validation.on_trees(comm, OPS_BY_NAME[op])


class WholeSteps:
    def __init__(self, comm: Base, op: str, bucket_bytes: int) -> None:
        self._comm, self._op, self._bucket_bytes = comm, op, min(bucket_bytes, 2**62)
        self._digest = 0

    def accept(self, tree: Any) -> None:
        self._digest = _reduce_known(self._comm, tree, self._op, self._bucket_bytes, None)

    def reduce(self, tree: Any) -> Any:
        """Collective. A rank with no whole tree passes NotImplemented, and all then get that."""
        return _reduce_known(self._comm, tree, self._op, self._bucket_bytes, self._digest)
