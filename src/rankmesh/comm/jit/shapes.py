"""The shape of a collective's result, as far as one rank's own arguments tell."""

from __future__ import annotations

from typing import Any

from rankmesh._native import Kind
from rankmesh.buffers.buffer import describe_array
from rankmesh.comm.jit.traced_call import Spec
from rankmesh.core.arguments import counts_of
from rankmesh.core.plans import CollectivePlan
from rankmesh.diagnostics.calls import CUT, JOINED


def shape_collective(
    plan: CollectivePlan,
    x: Spec | None,
    out: Spec | None,
    keywords: dict[str, Any],
) -> tuple[Spec | None, Spec | None]:
    """What this rank sends and gets. It puts the axes and counts of `keywords` in plain form.

    Without `recv_counts`, the other ranks are taken to make the very same call. That is checked
    when it runs.
    """
    kind, axis, join_axis = plan.call.kind, plan.call.axis, plan.call.join_axis
    rank, size = plan.engine.rank, plan.engine.size
    for key in ("counts", "recv_counts"):
        if keywords.get(key) is not None:
            keywords[key] = counts_of(keywords[key], size, key)
    if kind is Kind.all_to_all:
        keywords.update(split_axis=axis, concat_axis=join_axis)
    elif "axis" in keywords:
        keywords["axis"] = join_axis if kind in JOINED else axis
    if out:
        return None, out
    assert x
    if kind in JOINED and not x.shape:
        x = Spec((1,), x.dtype)
    result = x
    if kind in CUT:
        result = x.with_length(axis, _piece_length(x, axis, keywords["counts"], rank, size))
    if kind in JOINED:
        counts = keywords["recv_counts"] or [result.shape[join_axis]] * size
        keywords["recv_counts"] = counts
        result = result.with_length(join_axis, sum(counts))
    return x if plan.sends else None, result if plan.receives else None


def _piece_length(x: Spec, axis: int, counts: list[int] | None, rank: int, size: int) -> int:
    length = x.shape[axis]
    if counts is None:
        return length // size + (rank < length % size)
    if sum(counts) != length:
        raise ValueError(
            f"counts {counts} add up to {sum(counts)}, and must add up to {length}, "
            f"the length of {describe_array(x.dtype, x.shape)} along axis {axis}"
        )
    return counts[rank]
