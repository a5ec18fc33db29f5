"""Carries out each rule's linear map, on NumPy arrays or on detached tensors.

A maker works out all that follows from the rule, this rank and the number of ranks, and gives the
map: a function of `x`, `comm`, the module `xp` of the array's library, and `out`, which is the
result's memory or None. The local maps also take JAX's tracers.

If a rule lacks the lengths that it joins, its map gives them beside the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rankmesh._native import Family, Kind
from rankmesh.autograd.rules import Rule
from rankmesh.comm.communicator import Communicator
from rankmesh.core.methods import planned
from rankmesh.core.plans import CollectivePlan, Plan
from rankmesh.diagnostics.calls import Call, Purpose
from rankmesh.diagnostics.derivatives import encode_shift

Map = Callable[[Any, Communicator, Any, Any], Any]


def _all_reduce(rule: Rule, rank: int, size: int) -> Map:
    op = "mean" if rule.mean else "sum"
    return lambda x, comm, xp, out: comm.all_reduce(x, op, out=out)


def _all_gather(rule: Rule, rank: int, size: int) -> Map:
    mean, axis, known = rule.mean, rule.join_axis, rule.recv_counts or None
    return lambda x, comm, xp, out: comm.all_gather(
        _divided(x, size, xp) if mean else x,
        axis=axis,
        recv_counts=known,
        out=out,
        return_counts=known is None,
    )


def _reduce_scatter(rule: Rule, rank: int, size: int) -> Map:
    op, axis, counts, even = "mean" if rule.mean else "sum", rule.axis, rule.counts, _even(rule)
    return lambda x, comm, xp, out: comm.reduce_scatter(
        x, op, axis=axis, counts=None if x.shape[axis] == even else counts, out=out
    )


def _all_to_all(rule: Rule, rank: int, size: int) -> Map:
    axis, join_axis, counts, even = rule.axis, rule.join_axis, rule.counts, _even(rule)
    known = rule.recv_counts or None
    return lambda x, comm, xp, out: comm.all_to_all(
        x,
        split_axis=axis,
        concat_axis=join_axis,
        counts=None if x.shape[axis] == even else counts,
        recv_counts=known,
        out=out,
        return_counts=known is None,
    )


def _broadcast(rule: Rule, rank: int, size: int) -> Map:
    """With an `out` the ranks compare their shapes, which their gradients must have."""
    root = rule.root
    return lambda x, comm, xp, out: comm.broadcast(
        x, root, out=_empty_like(x, xp) if out is None else out
    )


def _reduce(rule: Rule, rank: int, size: int) -> Map:
    root = rule.root

    def reduce(x: Any, comm: Communicator, xp: Any, out: Any) -> Any:
        total = comm.reduce(x, root=root, out=out)
        if rank == root:
            return total
        return xp.zeros_like(x) if out is None else _zeroed(out)

    return reduce


def _shift(rule: Rule, rank: int, size: int) -> Map:
    source, dest = (
        peer % size if rule.periodic or 0 <= peer < size else None
        for peer in (rank - rule.steps, rank + rule.steps)
    )
    code, is_known = encode_shift(rule.steps, rule.periodic, size), bool(rule.recv_counts)
    [own_length], [length] = rule.counts, rule.recv_counts or rule.counts
    counts = _only_for(dest, own_length, size)
    expected = _only_for(source, length, size) if is_known else None

    def shift(x: Any, comm: Communicator, xp: Any, out: Any) -> Any:
        if x.shape[0] != own_length:  # No peer would notice if it is not sent.
            with comm._refusing(Kind.all_to_all, Purpose.shift):
                raise ValueError(f"counts[{rank}] is {own_length}, and x has length {x.shape[0]}")
        sent = x[:0] if dest is None else x
        y = _send_along(comm, sent, code, counts, expected, None if source is None else out)
        if source is None and out is None:
            y = xp.zeros((length, *x.shape[1:]), dtype=x.dtype, device=x.device)
        elif source is None:
            y = _zeroed(out)
        return y if is_known else (y, [y.shape[0]])

    return shift


@planned(Family.arrays, kind=Kind.all_to_all, purpose=Purpose.shift)
def _send_along(
    comm: Communicator, x: Any, code: int, counts: object, recv_counts: object, out: Any
) -> Plan:
    """Unlike a message, a collective is compared, and no receive of the program's can take it."""
    call = Call(Kind.all_to_all, Purpose.shift, root=code)
    return CollectivePlan(comm._engine_for(call.kind, call.purpose), comm._stall_timeout, call)


def _replicate(rule: Rule, rank: int, size: int) -> Map:
    mean = rule.mean
    return lambda x, comm, xp, out: _divided(x, size, xp) if mean else x


def _split(rule: Rule, rank: int, size: int) -> Map:
    axis, counts = rule.axis, rule.counts
    if min(counts) < 0:
        raise ValueError(f"counts must be lengths of 0 or more, not {list(counts)}")
    total, start = sum(counts), sum(counts[:rank])
    index = (slice(None),) * axis + (slice(start, start + counts[rank]),)

    def split(x: Any, comm: Communicator, xp: Any, out: None) -> Any:
        if x.shape[axis] != total:
            raise ValueError(
                f"counts add up to {total}, and x has length {x.shape[axis]} along axis {axis}"
            )
        piece = x[index]  # A view, which would keep all of `x` alive.
        return piece.clone() if _is_torch(xp) else xp.asarray(piece, copy=True)

    return split


def _divided(x: Any, size: int, xp: Any) -> Any:
    return x / size if _is_torch(xp) else xp.asarray(x / size, dtype=x.dtype)


def _is_torch(xp: Any) -> bool:
    """Its `asarray` would move a tensor to the default device."""
    return bool(xp.__name__ == "torch")


def _even(rule: Rule) -> int | None:
    """The length that its counts cut evenly, if any. Such a cut is quicker without them."""
    first, size = rule.counts[0], len(rule.counts)
    return first * size if rule.counts.count(first) == size else None


def _only_for(peer: int | None, length: int, size: int) -> Sequence[int]:
    counts = [0] * size
    if peer is not None:
        counts[peer] = length
    return counts


def _empty_like(x: Any, xp: Any) -> Any:
    """In C order, like every other result."""
    if _is_torch(xp):
        return xp.empty_like(x, memory_format=xp.contiguous_format)
    return xp.empty(x.shape, x.dtype)


def _zeroed(x: Any) -> Any:
    x[...] = 0
    return x


MAPS: dict[str, Callable[[Rule, int, int], Map]] = {
    "all_reduce": _all_reduce,
    "all_reduce_replicated": _all_reduce,
    "all_gather": _all_gather,
    "all_gather_replicated": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "shift": _shift,
    "replicate": _replicate,
    "split": _split,
}
