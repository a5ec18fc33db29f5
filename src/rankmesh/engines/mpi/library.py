"""MPI's own collectives."""

from collections.abc import Sequence
from typing import Any

from mpi4py import MPI

from rankmesh._native import Kind, Op
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.engines.network.link import Errand, Handle, Library

OPS = {
    Op.sum: MPI.SUM,
    Op.prod: MPI.PROD,
    Op.min: MPI.MIN,
    Op.max: MPI.MAX,
    Op.and_: MPI.BAND,
    Op.or_: MPI.BOR,
    Op.xor: MPI.BXOR,
}
_SIGNED = ("int32", "int64")
_INTEGERS = (*_SIGNED, "uint32", "uint64")
# MPI has no 16-bit floats, and drops NaN in min and max. Some libraries saturate the sums of short
# integers, and compare unsigned ones as signed.
_DTYPES = {
    Op.sum: (*_INTEGERS, "float32", "float64", "complex64", "complex128"),
    Op.prod: (*_INTEGERS, "float32", "float64"),
    Op.min: _SIGNED,
    Op.max: _SIGNED,
} | dict.fromkeys((Op.and_, Op.or_, Op.xor), (*_INTEGERS, "int8", "int16", "uint8", "uint16"))


def gives_numpys_result(op: Op, dtype: DType) -> bool:
    return dtype.name in _DTYPES[op]


def _cut(array: Array | None, counts: Sequence[int]) -> Any:
    return None if array is None else [array, counts]


class MpiLibrary(Library):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm

    def start(self, errand: Errand) -> Handle:
        comm: Any = self.comm
        kind, op, root, x, out, sent, received, is_even = errand
        match kind:
            case Kind.all_reduce:
                return comm.Iallreduce(MPI.IN_PLACE if x is out else x, out, OPS[op])
            case Kind.reduce:
                return comm.Ireduce(x, out, OPS[op], root)
            case Kind.reduce_scatter if is_even:
                return comm.Ireduce_scatter_block(x, out, OPS[op])
            case Kind.reduce_scatter:
                return comm.Ireduce_scatter(x, out, sent, OPS[op])
            case Kind.scan:
                return comm.Iscan(x, out, OPS[op])
            case Kind.broadcast:
                return comm.Ibcast(out, root)
            case Kind.all_gather if is_even:
                return comm.Iallgather(x, out)
            case Kind.all_gather:
                return comm.Iallgatherv(x, [out, received])
            case Kind.gather:
                return comm.Igatherv(x, _cut(out, received), root)
            case Kind.scatter:
                return comm.Iscatterv(_cut(x, sent), out, root)
            case Kind.all_to_all if is_even:
                return comm.Ialltoall(x, out)
        return comm.Ialltoallv([x, sent], [out, received])

    def close(self) -> None:
        self.comm.Free()
