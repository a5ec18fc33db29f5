"""Carries out each rule's linear map, on NumPy arrays or on detached tensors.

`xp` is the module of the array's library, and `out` the result's memory, if that is given. A map
gives its result, and the lengths that it joined. The local maps also take JAX's tracers.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rankmesh._native import Family, Kind
from rankmesh.autograd.rules import Rule
from rankmesh.comm.communicator import Communicator
from rankmesh.core.arguments import counts_of
from rankmesh.core.methods import planned
from rankmesh.core.plans import CollectivePlan, Plan
from rankmesh.diagnostics.calls import Call, Purpose
from rankmesh.diagnostics.derivatives import encode_shift

Mapped = tuple[Any, Sequence[int]]


def _all_reduce(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    return comm.all_reduce(x, "mean" if rule.mean else "sum", out=out), ()


def _all_gather(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    joined: Mapped = comm.all_gather(
        _scaled(rule, x, comm, xp),
        axis=rule.join_axis,
        recv_counts=rule.recv_counts or None,
        out=out,
        return_counts=True,
    )
    return joined


def _reduce_scatter(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    op = "mean" if rule.mean else "sum"
    return comm.reduce_scatter(x, op, axis=rule.axis, counts=_if_uneven(rule, x), out=out), ()


def _all_to_all(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    joined: Mapped = comm.all_to_all(
        x,
        split_axis=rule.axis,
        concat_axis=rule.join_axis,
        counts=_if_uneven(rule, x),
        recv_counts=rule.recv_counts or None,
        out=out,
        return_counts=True,
    )
    return joined


def _broadcast(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    if out is None:  # With it the ranks compare their shapes, which their gradients must have.
        out = xp.empty(x.shape, dtype=x.dtype, device=x.device)
    return comm.broadcast(x, rule.root, out=out), ()


def _reduce(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    total = comm.reduce(x, root=rule.root, out=out)
    return _zeros(x, x.shape, xp, out) if total is None else total, ()


def _shift(rule: Rule, x: Any, comm: Communicator, xp: Any, out: Any) -> Mapped:
    source, dest = comm.shift(rule.steps, periodic=rule.periodic)
    counts, expected = [0] * comm.size, [0] * comm.size
    if dest is not None:
        counts[dest] = len(x)
    if source is not None:
        expected[source] = sum(rule.recv_counts)
    y = _send_along(
        comm,
        x[:0] if dest is None else x,
        encode_shift(rule.steps, rule.periodic, comm.size),
        counts,
        expected if rule.recv_counts else None,
        None if source is None else out,
    )
    if source is None:
        y = _zeros(x, (*(rule.recv_counts or rule.counts), *x.shape[1:]), xp, out)
    return y, (len(y),)


@planned(Family.arrays, kind=Kind.all_to_all, purpose=Purpose.shift)
def _send_along(
    comm: Communicator, x: Any, code: int, counts: object, recv_counts: object, out: Any
) -> Plan:
    """Unlike a message, a collective is compared, and no receive of the program's can take it."""
    call = Call(Kind.all_to_all, Purpose.shift, root=code)
    return CollectivePlan(comm._engine_for(call.kind, call.purpose), comm._stall_timeout, call)


def _replicate(rule: Rule, x: Any, comm: Communicator, xp: Any, _: None) -> Mapped:
    return _scaled(rule, x, comm, xp), ()


def _split(rule: Rule, x: Any, comm: Communicator, xp: Any, _: None) -> Mapped:
    counts, length = rule.counts, x.shape[rule.axis]
    if min(counts) < 0 or sum(counts) != length:
        raise ValueError(
            f"counts add up to {sum(counts_of(counts, comm.size, 'counts'))}, and x has length "
            f"{length} along axis {rule.axis}"
        )
    start = sum(counts[: comm.rank])
    piece = x[(slice(None),) * rule.axis + (slice(start, start + counts[comm.rank]),)]
    return xp.asarray(piece, copy=True), ()  # A view would keep all of `x` alive.


def _scaled(rule: Rule, x: Any, comm: Communicator, xp: Any) -> Any:
    return xp.asarray(x / comm.size, dtype=x.dtype) if rule.mean else x


def _if_uneven(rule: Rule, x: Any) -> Sequence[int] | None:
    """An even cut is quicker without its counts."""
    first, size = rule.counts[0], len(rule.counts)
    is_even = rule.counts.count(first) == size and first * size == x.shape[rule.axis]
    return None if is_even else rule.counts


def _zeros(like: Any, shape: Sequence[int], xp: Any, out: Any) -> Any:
    if out is None:
        return xp.zeros(shape, dtype=like.dtype, device=like.device)
    out[...] = 0
    return out


MAPS: dict[str, Callable[[Rule, Any, Communicator, Any, Any], Mapped]] = {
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
