"""Put, get and the accumulates, on any buffers and datatypes."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmesh._native import Dtype, plain_dtype
from rankmesh._native import Op as CoreOp
from rankmesh.deferred import np
from rankmesh.engines.windows.contract import Runs, keep, replace
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers import specs
from rankmesh.MPI.datatypes.datatype import Datatype, require_committed
from rankmesh.MPI.datatypes.layout import Array, Layout
from rankmesh.MPI.datatypes.signature import Signature
from rankmesh.MPI.datatypes.state import TypeState
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.ops import NO_OP, Op
from rankmesh.MPI.windows.epochs import require_access
from rankmesh.MPI.windows.state import WindowState

if TYPE_CHECKING:
    from rankmesh.MPI.buffers.regions import Region


class _Target(NamedTuple):
    """Bytes of one rank's memory, which are known to lie in the window."""

    rank: int
    origin: int
    layout: Layout
    signature: Signature
    nbytes: int

    def runs(self, nbytes: int | None = None) -> Runs:
        """Those of its first `nbytes`."""
        runs = np.stack(self.layout._all_runs(), axis=1)
        runs[:, 0] += self.origin
        if nbytes is not None and nbytes < self.nbytes:
            runs[:, 1] = np.minimum(runs[:, 1], nbytes - (np.cumsum(runs[:, 1]) - runs[:, 1]))
            runs = runs[runs[:, 1] > 0]
        return runs


def _locate(state: WindowState, call: str, rank: int, target: Any, like: Region) -> _Target:
    """What `target` leaves out is as in `like`."""
    fields = [0, like.count, like.datatype]
    if isinstance(target, list | tuple) and len(target) <= len(fields):
        fields[: len(target)] = target
    elif hasattr(target, "__index__"):
        fields[0] = target
    elif target is not None:
        raise ValueError(f"target must be a displacement, or [disp, count, datatype]: {target!r}")
    displacement, count = operator.index(fields[0]), operator.index(fields[1])  # type: ignore[arg-type]
    datatype = Datatype._checked(fields[2])._live()
    require_access(state, call, rank)
    if count < 0:
        raise state.error(c.ERR_COUNT, call, f"the target's count is negative: {count}")
    if count:
        require_committed(datatype)
    layout, signature = datatype.typemap.items(count), datatype.typemap.signature
    found = _Target(
        rank, displacement * state.units[rank], layout, signature, count * signature.size
    )
    if found.nbytes:
        _require_inside(state, call, found)
    return found


def _require_inside(state: WindowState, call: str, target: _Target) -> None:
    low, high = (target.origin + bound for bound in target.layout.bounds())
    rank, size = target.rank, state.memory.sizes[target.rank]
    if state.attachments:
        if 0 <= low <= high <= size:
            if (run := state.attachments.find_outside(rank, target.runs())) is None:
                return
            low, high = int(run[0]), int(run.sum())
        problem = f"rank {rank} has not attached addresses {low:#x} to {high:#x}"
    elif low < 0 or high > size:
        problem = f"it reaches from byte {low} to byte {high}, and rank {rank} has {size} bytes"
    else:
        return
    raise state.error(c.ERR_RMA_RANGE, call, problem)


def _require_match(
    state: WindowState, call: str, own: Region, target: _Target, is_source: bool
) -> None:
    """As between a message and its receive. `own` `is_source` if it goes to the target."""
    sent, room = (own.nbytes, target.nbytes) if is_source else (target.nbytes, own.nbytes)
    if sent > room:
        place = "target" if is_source else "buffer"
        problem = f"{sent} bytes do not fit in a {place} of {room}"
        raise state.error(c.ERR_TRUNCATE, call, problem)
    dtypes = own.dtype, target.signature.dtype
    if sent and dtypes[0] != dtypes[1] and np.uint8 not in dtypes:
        problem = f"the buffer has {dtypes[0]}, and the target {dtypes[1]}"
        raise state.error(c.ERR_TYPE, call, problem)


def _view(state: WindowState, call: str, target: _Target) -> Array | None:
    """The target's memory, where NumPy moves the data faster than a list of runs would."""
    if target.layout.is_contiguous or state.attachments or not state.memory.native:
        return None
    state.memory.require_usable(call, target.rank)
    return state.memory.view(target.rank)


def put(state: WindowState, call: str, origin: Any, target_rank: int, target: Any) -> None:
    if (rank := state.target(call, target_rank)) is None:
        return
    source = specs.region(origin, writable=False)
    found = _locate(state, call, rank, target, source)
    _require_match(state, call, source, found, True)
    if not source.nbytes:
        return
    if (view := _view(state, call, found)) is not None:
        found.layout.scatter(view, found.origin, source.packed())
        state.memory.sync()
    else:
        state.memory.write(call, rank, found.runs(source.nbytes), source.packed())


def get(state: WindowState, call: str, origin: Any, target_rank: int, target: Any) -> None:
    if (rank := state.target(call, target_rank)) is None:
        return
    out = specs.region(origin, writable=True)
    found = _locate(state, call, rank, target, out)
    _require_match(state, call, out, found, False)
    if not found.nbytes:
        return
    if (view := _view(state, call, found)) is not None:
        out.write(found.layout.gather(view, found.origin))
    elif out.view is not None and out.view.flags.c_contiguous:
        state.memory.read(call, rank, found.runs(), out.packed()[: found.nbytes])
    else:
        state.memory.read(call, rank, found.runs(), packed := np.empty(found.nbytes, np.uint8))
        out.write(packed)


def accumulate(
    state: WindowState, call: str, origin: Any, result: Any, target_rank: int, target: Any, op: Op
) -> None:
    """`result` is a list of its specification, or empty."""
    Op._checked(op)._live()
    if (rank := state.target(call, target_rank)) is None:
        return
    source = specs.region(origin, writable=False)
    out = specs.region(result[0], writable=True) if result else None
    only_reads = op == NO_OP
    like = out if out and only_reads and not source.count else source
    found = _locate(state, call, rank, target, like)
    if out:
        _require_match(state, call, out, found, False)
    if not only_reads:
        _require_match(state, call, source, found, True)
        _require_same_elements(state, call, source, found)
    if out and not only_reads and source.nbytes < found.nbytes:
        problem = f"the origin has {source.nbytes} bytes, and the target {found.nbytes}"
        raise state.error(c.ERR_COUNT, call, problem)
    if not (nbytes := found.nbytes if only_reads else source.nbytes):
        return
    try:
        how = op._accumulation(found.signature.element)._replace(fetches=bool(out))
    except MPIException as error:
        raise state.error(c.ERR_OP, call, error.detail) from None
    operand = np.zeros(nbytes, np.uint8) if only_reads else source.packed()
    before = state.memory.accumulate(call, rank, found.runs(nbytes), operand.view(how.dtype), how)
    if out:
        out.write(before)


def window_kernel(op: Op, datatype: TypeState | None) -> tuple[CoreOp, Dtype, bool, int] | None:
    """For native code: the operation, its dtype, whether it replaces, and an element's size."""
    if datatype is None:
        return None
    try:
        how = op._accumulation(datatype.typemap.signature.element)
    except MPIException:
        return None
    if how.combine in (keep, replace):
        return CoreOp.none, Dtype.none, how.combine is replace, how.dtype.itemsize
    if how.op is CoreOp.custom:
        return None
    return how.op, plain_dtype(how.dtype), False, how.dtype.itemsize


def _require_same_elements(state: WindowState, call: str, source: Region, target: _Target) -> None:
    """Bytes do not stand for any type here, since arithmetic is done on them."""
    ours, theirs = source._type.typemap.signature.element, target.signature.element
    if source.nbytes and ours and theirs and ours.dtype != theirs.dtype:
        problem = f"the origin has MPI.{ours.name}, and the target MPI.{theirs.name}"
        raise state.error(c.ERR_TYPE, call, problem)


def _require_single(**regions: Region) -> None:
    first = next(iter(regions.values()))
    for name, region in regions.items():
        if region.count != 1:
            raise ValueError(f"{name} must have one element, and has {region.count}")
        if region.datatype != first.datatype:
            names = first.datatype.name, region.datatype.name
            raise ValueError(f"the buffers differ in datatype: {names[0]} and {names[1]}")
    if not first._type.element and first._type.typemap.signature.elements != 1:
        raise MPIException(c.ERR_TYPE, "an atomic operation takes only a predefined datatype")


def fetch_and_op(
    state: WindowState, origin: Any, result: Any, target_rank: int, displacement: int, op: Op
) -> None:
    if state.target("Fetch_and_op", target_rank) is None:
        return
    origin = result if origin is None and op == NO_OP else origin
    _require_single(
        origin=specs.region(origin, writable=False), result=specs.region(result, writable=True)
    )
    target = operator.index(displacement)
    accumulate(state, "Fetch_and_op", origin, [result], target_rank, target, op)


def compare_and_swap(
    state: WindowState, origin: Any, compare: Any, result: Any, target_rank: int, displacement: int
) -> None:
    call = "Compare_and_swap"
    if (rank := state.target(call, target_rank)) is None:
        return
    desired, expected = (specs.region(each, writable=False) for each in (origin, compare))
    out = specs.region(result, writable=True)
    _require_single(origin=desired, compare=expected, result=out)
    found = _locate(state, call, rank, operator.index(displacement), desired)
    element = found.signature.element
    assert element
    if element.dtype.names:
        raise state.error(c.ERR_TYPE, call, f"it does not take MPI.{element.name}")
    values = (each.packed().view(element.dtype) for each in (expected, desired))
    out.write(state.memory.compare_swap(call, rank, np.array([found.origin]), *values))
