"""The operations of a reduction, and the dtypes that they take and give."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

from rankmesh import _native
from rankmesh._native import Dtype, Op
from rankmesh.buffers.array_kinds import array_kind_of, restore, view_of
from rankmesh.buffers.buffer import Buffer
from rankmesh.buffers.dtypes import Array, DType, decode_dtype
from rankmesh.deferred import np

ReduceOp: TypeAlias = str | Callable[[Any, Any], Any]

OPS_BY_NAME = {op.name.rstrip("_"): op for op in Op if op not in (Op.none, Op.custom)}


_MPI_OPS = {"SUM": "sum", "PROD": "prod", "MIN": "min", "MAX": "max"}
_MPI_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_TORCH_OPS = _MPI_OPS | {"PRODUCT": "prod", "AVG": "mean"}


def name_foreign_op(op: Any) -> str | None:
    """Our name for one of torch.distributed's or mpi4py's operations, which are callable too."""
    torch_ops = getattr(sys.modules.get("torch.distributed"), "ReduceOp", None)
    if torch_ops and isinstance(op, torch_ops):
        name: str = getattr(op, "op", op).name
        return _TORCH_OPS.get(name, name)
    for module in map(sys.modules.get, ("mpi4py.MPI", "rankmesh.MPI")):
        if module and isinstance(op, module.Op):
            return next(
                (ours for name, ours in _MPI_OPS.items() if op == getattr(module, name)), None
            )
    return None


def parse_op(op: object) -> Op:
    op = name_foreign_op(op) or op
    if isinstance(op, str) and op in OPS_BY_NAME:
        return OPS_BY_NAME[op]
    if callable(op):
        return Op.custom
    raise (ValueError if isinstance(op, str) else TypeError)(
        f"op must be one of {', '.join(map(repr, OPS_BY_NAME))} or a function of two arrays, "
        f"not {op!r}"
    )


def folded_dtype(x: Buffer, op: Op) -> DType:
    if op is Op.custom:
        return x.array.dtype
    code = _native.folded_dtype(x.code, op)
    if code is not Dtype.none:
        return decode_dtype(code, b"")
    bitwise = op in (Op.and_, Op.or_, Op.xor)
    takes = (
        "bool and integers" if bitwise else "bool, integers, floats of 16 to 64 bits and complex"
    )
    raise TypeError(f"op {op.name.rstrip('_')!r} takes {takes}, and x has dtype {x.array.dtype}")


def name_function(function: object) -> tuple[bytes, int]:
    """Its name for reports, and a digest by which the ranks compare their functions."""
    name = getattr(function, "__name__", None) or type(function).__name__
    note = name.encode(errors="replace")
    code = getattr(getattr(function, "__code__", None), "co_code", b"")  # Tells lambdas apart.
    return note, zlib.crc32(note + code)


class CustomOp:
    """A user's function as a function of NumPy arrays. It sees arrays of the caller's own kind."""

    def __init__(self, function: Callable[[Any, Any], Any], x: Buffer, like: object) -> None:
        self._function = function
        self._array_kind = x.array_kind
        self._like = like
        self.note, self.digest = name_function(function)
        self.name = self.note.decode()
        is_short = x.code in (Dtype.float16, Dtype.bfloat16)
        self.carry: DType = np.dtype(np.float32) if is_short else x.array.dtype

    def __call__(self, left: Array, right: Array) -> Array:
        value = self._function(
            *(restore(each, self._array_kind, self._like) for each in (left, right))
        )
        return self.check(value, left)

    def check(self, value: object, left: Array) -> Array:
        """What the function has returned, as an array like `left`."""
        result = view_of(value, array_kind_of(value), f"the result of op {self.name}")
        if result.shape != left.shape:
            raise ValueError(
                f"op {self.name} must keep the shape {left.shape}, and returned {result.shape}"
            )
        return result.astype(self.carry, casting="same_kind", copy=False)
