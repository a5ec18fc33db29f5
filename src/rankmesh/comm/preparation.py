"""From a collective's arguments to its call, and from what the engine gives to its result."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import Buffer, as_input, as_output, buffer_of
from rankmesh.buffers.flavors import Flavor, flavor_of, restore, restore_tensor
from rankmesh.buffers.ops import CustomOp, folded_dtype, parse_op
from rankmesh.buffers.tensors import torch_dtype
from rankmesh.comm.arguments import axis_of, check_fit, counts_of, rank_in
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.geometry import partition

Prepared: TypeAlias = tuple[Call, Callable[[Arrival], Any]]


def no_result(_: object) -> None:
    return None


def deliver(arrival: Arrival, like: object, out: object, target: Buffer | None = None) -> Any:
    """`out` if it was given. Otherwise an array of `like`'s kind, or failing that the sender's.

    `target` is the buffer that was made of `out`.
    """
    if target and target.mirror:
        target.write_back()
    if out is not None or arrival.array is None or arrival.form is None:
        return out
    own = None if like is None else flavor_of(like)
    # A placeholder such as 0 or [], or bytes that were sent, say nothing about the kind wanted.
    decides = own in (Flavor.NUMPY, Flavor.TORCH, Flavor.JAX, Flavor.CUDA) or (
        own is Flavor.OTHER and hasattr(like, "__array_namespace__")
    )
    flavor = own if own is not None and decides else arrival.form.flavor
    convert = restore if isinstance(arrival.array, np.ndarray) else restore_tensor
    return convert(arrival.array, flavor, like if flavor == own else None)


def _bounds(counts: object, x: Buffer | None, axis: int, size: int) -> list[int]:
    if counts is None:
        return []
    lengths = counts_of(counts, size, "counts")
    if x and sum(lengths) != x.array.shape[axis]:
        raise ValueError(
            f"counts {lengths} add up to {sum(lengths)}, and must add up to "
            f"{x.array.shape[axis]}, the length of {x.form} along axis {axis}"
        )
    return [0, *accumulate(lengths)]


def _piece_shape(engine: Engine, x: Buffer, axis: int, bounds: list[int]) -> tuple[int, ...]:
    shape, rank = x.array.shape, engine.rank
    if bounds:
        length = bounds[rank + 1] - bounds[rank]
    else:
        length = len(partition(shape[axis], engine.size)[rank])
    return (*shape[:axis], length, *shape[axis + 1 :])


def barrier(engine: Engine, kind: Kind) -> Prepared:
    return Call(kind), no_result


def from_root(
    engine: Engine, kind: Kind, x: object, root: object, axis: object, counts: object, out: object
) -> Prepared:
    """broadcast and scatter."""
    limit, lazy = engine.settings.max_message_bytes, engine.stages_for_itself
    root = rank_in(engine.size, root, "root")
    source = as_input(x, limit, "x", lazy) if engine.rank == root else None
    target = None if out is None else as_output(out, limit, "out", lazy)
    cut = kind is Kind.scatter
    axis = axis_of(source or target, axis, "axis") if cut else 0
    bounds = _bounds(counts, source, axis, engine.size)
    if source and target:
        shape = _piece_shape(engine, source, axis, bounds) if cut else source.array.shape
        check_fit(target, source.array.dtype, shape)
    call = Call(kind, x=source, out=target, root=root, axis=axis, bounds=bounds)
    return call, lambda arrival: deliver(arrival, x, out, target)


def join(
    engine: Engine,
    kind: Kind,
    x: object,
    out: Any,
    return_counts: bool,
    *,
    root: object = 0,
    split_axis: object = 0,
    concat_axis: object = 0,
    counts: object = None,
    recv_counts: object = None,
) -> Prepared:
    """gather, all_gather and all_to_all."""
    limit, size, lazy = engine.settings.max_message_bytes, engine.size, engine.stages_for_itself
    root = rank_in(size, root, "root")
    source = as_input(x, limit, "x", lazy)
    axis, bounds = 0, []
    if kind is Kind.all_to_all:
        axis = axis_of(source, split_axis, "split_axis")
        join_axis = axis_of(source, concat_axis, "concat_axis")
        bounds = _bounds(counts, source, axis, size)
        shape = _piece_shape(engine, source, axis, bounds)
    else:
        if not source.array.ndim:
            source = source._replace(array=source.array.reshape(1))
        join_axis = axis_of(source, concat_axis, "axis")
        shape = source.array.shape
    receives = kind is not Kind.gather or engine.rank == root
    target = as_output(out, limit, "out", lazy) if receives and out is not None else None
    if target:
        check_fit(target, source.array.dtype, shape, join_axis)

    def finish(arrival: Arrival) -> Any:
        if not receives:
            return None
        if not return_counts:
            return deliver(arrival, x, out, target)
        filled = sum(arrival.counts)
        if target and filled != target.array.shape[join_axis]:
            prefix = (*[slice(None)] * join_axis, slice(filled))
            target.write_back(prefix)
            result = out[prefix if join_axis else slice(filled)]
        else:
            result = deliver(arrival, x, out, target)
        return result, list(arrival.counts)

    call = Call(
        kind,
        x=source,
        out=target,
        root=root,
        axis=axis,
        join_axis=join_axis,
        bounds=bounds,
        expected=() if recv_counts is None else counts_of(recv_counts, size, "recv_counts"),
        wants_counts=bool(return_counts),
    )
    return call, finish


def reduction(
    engine: Engine,
    kind: Kind,
    x: object,
    op: Any,
    out: object,
    *,
    root: object = 0,
    axis: object = 0,
    counts: object = None,
) -> Prepared:
    """all_reduce, reduce, scan and reduce_scatter."""
    limit, lazy = engine.settings.max_message_bytes, engine.stages_for_itself
    root = rank_in(engine.size, root, "root")
    code = parse_op(op)
    source = as_input(int(x) if type(x) is bool and code is Op.sum else x, limit, "x", lazy)
    swapped = not source.array.dtype.isnative and code is not Op.custom
    given_dtype = source.array.dtype
    if swapped:
        source = buffer_of(source.array.astype(given_dtype.newbyteorder("=")), source.flavor)
    dtype = folded_dtype(source, code)
    result_dtype = given_dtype if dtype == source.array.dtype else dtype

    axis = axis_of(source, axis, "axis") if kind is Kind.reduce_scatter else 0
    bounds = _bounds(counts, source, axis, engine.size)
    call = Call(kind, x=source, op=code, root=root, axis=axis, bounds=bounds)
    if code is Op.custom:
        function = CustomOp(op, source, x)
        name = function.name.encode(errors="replace")
        call = call._replace(function=function, note=name, op_name=function.digest)
    if engine.rank != root if kind is Kind.reduce else (kind, engine.rank) == _NO_PREFIX:
        return call, no_result

    shape = source.array.shape
    if kind is Kind.reduce_scatter:
        shape = _piece_shape(engine, source, axis, bounds)
    if out is None and source.mirror:
        out = source.mirror.tensor.new_empty(shape, dtype=torch_dtype(dtype))
    target = None if out is None else as_output(out, limit, "out", lazy)
    if target:
        check_fit(target, result_dtype, shape)
    folded = target if target and not swapped else buffer_of(np.empty(shape, dtype))

    def finish(_: Arrival) -> Any:
        if target is None:
            return restore(folded.array.astype(result_dtype, copy=False), source.flavor, x)
        if swapped:
            target.array[...] = folded.array
        if target.mirror:
            target.write_back()
        return out

    return call._replace(out=folded), finish


_NO_PREFIX = (Kind.exclusive_scan, 0)
