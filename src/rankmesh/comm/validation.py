"""The rules for the arguments of each collective on arrays or objects, which give its plan."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankmesh._native import Kind, Op, is_tree
from rankmesh.buffers.buffer import Buffer, as_input, as_output, buffer_of
from rankmesh.buffers.ops import folded_dtype, parse_op
from rankmesh.core.arguments import axis_of, rank_in
from rankmesh.core.plans import CollectivePlan
from rankmesh.diagnostics.calls import JOINED, Call, Purpose

if TYPE_CHECKING:
    from rankmesh.comm.base import Base

_NO_LIMIT = 2**63  # Sizes are checked on every call.


def _input(x: object) -> Buffer:
    return as_input(x, _NO_LIMIT, lazy=True)


def barrier(comm: Base) -> CollectivePlan:
    return CollectivePlan(comm._engine_for(Kind.barrier), comm._stall_timeout, Call(Kind.barrier))


def move(comm: Base, kind: Kind, root: int) -> CollectivePlan:
    """Along the first axis, for a front end that has checked the root."""
    return CollectivePlan(comm._engine_for(kind), comm._stall_timeout, Call(kind, root=root))


def from_root(
    comm: Base, kind: Kind, x: object, root: object, axis: object = 0, out: object = None
) -> CollectivePlan:
    """broadcast and scatter."""
    engine = comm._engine_for(kind)
    root = rank_in(engine.size, root, "root")
    if kind is Kind.broadcast:
        return CollectivePlan(engine, comm._stall_timeout, Call(kind, root=root))
    array: Buffer | None
    if engine.rank == root:
        array = _input(x)
    else:
        array = None if out is None else as_output(out, _NO_LIMIT, lazy=True)
    call = Call(kind, root=root, axis=axis_of(array, axis, "axis"))
    return CollectivePlan(engine, comm._stall_timeout, call)


def gather(
    comm: Base, kind: Kind, x: object, root: object, axis: object, return_counts: object
) -> CollectivePlan:
    """gather and all_gather, for which a 0-d array has one element along one axis."""
    engine, source = comm._engine_for(kind), _input(x)
    if not source.array.ndim:
        source = source.over(source.array.reshape(1))
    call = Call(
        kind,
        root=rank_in(engine.size, root, "root"),
        join_axis=axis_of(source, axis, "axis"),
        wants_counts=bool(return_counts),
    )
    return CollectivePlan(engine, comm._stall_timeout, call)


def all_to_all(
    comm: Base, x: object, split_axis: object, concat_axis: object, return_counts: object
) -> CollectivePlan:
    engine, source = comm._engine_for(Kind.all_to_all), _input(x)
    call = Call(
        Kind.all_to_all,
        axis=axis_of(source, split_axis, "split_axis"),
        join_axis=axis_of(source, concat_axis, "concat_axis"),
        wants_counts=bool(return_counts),
    )
    return CollectivePlan(engine, comm._stall_timeout, call)


def reduction(
    comm: Base, kind: Kind, x: object, op: object, root: object = 0, axis: object = 0
) -> CollectivePlan:
    """all_reduce, reduce, scan and reduce_scatter."""
    engine = comm._engine_for(kind)
    root, code = rank_in(engine.size, root, "root"), parse_op(op)
    if kind in (Kind.all_reduce, Kind.reduce) and is_tree(x):
        return on_trees(comm, code, root if kind is Kind.reduce else -1)
    counts_truths = type(x) is bool and code is Op.sum
    source = _input(0 if counts_truths else x)
    given = source.array.dtype
    is_swapped = not given.isnative and code is not Op.custom
    if is_swapped:
        source = buffer_of(source.array.astype(given.newbyteorder("=")))
    folded = folded_dtype(source, code)
    axis = axis_of(source, axis, "axis") if kind is Kind.reduce_scatter else 0

    plan = CollectivePlan(engine, comm._stall_timeout, Call(kind, op=code, root=root, axis=axis))
    plan.folded_dtype = folded
    plan.result_dtype = given if folded == source.array.dtype else folded
    if is_swapped or counts_truths:
        plan.converted_dtype = source.array.dtype
    return plan


def on_trees(comm: Base, op: Op, root: int = -1) -> CollectivePlan:
    """Gathers the heads that native/calls/tree_calls.cpp describes."""
    purpose = Purpose.all_reduce_of_a_tree if root < 0 else Purpose.reduce_of_a_tree
    plan = CollectivePlan(comm._live(), comm._stall_timeout, Call(Kind.all_gather, purpose))
    plan.tree = op, root
    return plan


def on_objects(
    comm: Base, kind: Kind, root: object = 0, purpose: Purpose = Purpose.OBJECTS
) -> CollectivePlan:
    engine = comm._engine_for(kind, purpose)
    root = rank_in(engine.size, root, "root")
    call = Call(kind, purpose, root=root, wants_counts=kind in JOINED)
    return CollectivePlan(engine, comm._stall_timeout, call)
