"""MPI's own collectives."""

from typing import Any

import numpy as np
from mpi4py import MPI

from rankmesh._native import Kind, Op
from rankmesh.buffers.dtypes import DType
from rankmesh.engines.network.transports.base import BackendCall, Handle, Library

OPS = {
    Op.sum: MPI.SUM,
    Op.prod: MPI.PROD,
    Op.min: MPI.MIN,
    Op.max: MPI.MAX,
    Op.and_: MPI.BAND,
    Op.or_: MPI.BOR,
    Op.xor: MPI.BXOR,
}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_WIDE = ("int32", "int64", "uint32", "uint64", "float32", "float64")
DATATYPES: dict[DType, MPI.Datatype] = {
    **{np.dtype(name): getattr(MPI, f"{name.upper()}_T") for name in _INTEGERS},
    np.dtype("float32"): MPI.FLOAT,
    np.dtype("float64"): MPI.DOUBLE,
    np.dtype("complex64"): MPI.C_FLOAT_COMPLEX,
    np.dtype("complex128"): MPI.C_DOUBLE_COMPLEX,
}
# MPI has no 16-bit floats, and drops NaN in min and max. Some libraries saturate the sums of short
# integers, and compare unsigned ones as signed.
_SAFE = {
    Op.sum: (*_WIDE, "complex64", "complex128"),
    Op.prod: _WIDE,
    **dict.fromkeys((Op.min, Op.max), ("int32", "int64")),
    **dict.fromkeys((Op.and_, Op.or_, Op.xor), tuple(_INTEGERS)),
}


def gives_numpys_result(op: Op, dtype: DType) -> bool:
    return dtype.name in _SAFE[op]


class MpiLibrary(Library):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm

    def start(self, backend_call: BackendCall) -> Handle:
        comm: Any = self.comm
        kind, op, root, x, out, sent, received, is_even = backend_call
        datatype = MPI.BYTE if op is Op.none or x is None else DATATYPES[x.dtype]
        source, target = (None if each is None else (each, datatype) for each in (x, out))
        match kind:
            case Kind.broadcast:
                return comm.Ibcast(target, root)
            case Kind.all_reduce:
                return comm.Iallreduce(MPI.IN_PLACE if x is out else source, target, OPS[op])
            case Kind.all_gather if is_even:
                return comm.Iallgather(source, target)
            case Kind.all_to_all if is_even:
                return comm.Ialltoall(source, target)
            case Kind.reduce:
                return comm.Ireduce(source, target, OPS[op], root)
            case Kind.scan:
                return comm.Iscan(source, target, OPS[op])
            case Kind.all_gather:
                return comm.Iallgatherv(source, (out, received, datatype))
            case Kind.gather:
                return comm.Igatherv(source, target and (out, received, datatype), root)
            case Kind.scatter:
                return comm.Iscatterv(source and (x, sent, datatype), target, root)
        return comm.Ialltoallv((x, sent, datatype), (out, received, datatype))

    def close(self) -> None:
        self.comm.Free()
