"""From a function's arguments to its rule. torch.compile traces this file too.

Each maker takes the shape of `x`, this rank, the number of ranks, and the function's own arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rankmesh.autograd.rules import Rule
from rankmesh.buffers.ops import name_foreign_op
from rankmesh.core.arguments import flag, listed
from rankmesh.geometry import integer

Shape = Sequence[int]


def _all_reduce(_: Shape, rank: int, size: int, op: object, replicated: object) -> Rule:
    name = "all_reduce_replicated" if _flag(replicated, "replicated") else "all_reduce"
    return Rule(name, _is_mean(op))


def _all_gather(
    shape: Shape, rank: int, size: int, axis: object, counts: object, replicated: object
) -> Rule:
    return Rule(
        "all_gather_replicated" if _flag(replicated, "replicated") else "all_gather",
        join_axis=_axis(shape, axis, "axis"),
        recv_counts=_counts(counts, size, "counts"),
    )


def _reduce_scatter(
    shape: Shape, rank: int, size: int, axis: object, counts: object, op: object
) -> Rule:
    along = _axis(shape, axis, "axis")
    return Rule("reduce_scatter", _is_mean(op), along, counts=_cut(shape[along], counts, size))


def _all_to_all(
    shape: Shape,
    rank: int,
    size: int,
    split_axis: object,
    concat_axis: object,
    counts: object,
    recv_counts: object,
) -> Rule:
    along = _axis(shape, split_axis, "split_axis")
    return Rule(
        "all_to_all",
        axis=along,
        join_axis=_axis(shape, concat_axis, "concat_axis"),
        counts=_cut(shape[along], counts, size),
        recv_counts=_counts(recv_counts, size, "recv_counts"),
    )


def _broadcast(_: Shape, rank: int, size: int, root: object) -> Rule:
    number = _integer(root, "root")
    if not 0 <= number < size:
        raise ValueError(f"root must be a rank from 0 to {size - 1}, not {number}")
    return Rule("broadcast", root=number)


def _shift(
    shape: Shape, rank: int, size: int, steps: object, periodic: object, counts: object
) -> Rule:
    distance, wraps = _integer(steps, "steps"), _flag(periodic, "periodic")
    lengths = _counts(counts, size, "counts")
    source = (rank - distance) % size if wraps or 0 <= rank - distance < size else rank
    return Rule(
        "shift",
        steps=distance,
        periodic=wraps,
        counts=lengths[rank : rank + 1] if len(lengths) > 0 else (shape[0],),
        recv_counts=lengths[source : source + 1],
    )


def _replicate(_: Shape, rank: int, size: int) -> Rule:
    return Rule("replicate")


def _split(shape: Shape, rank: int, size: int, axis: object, counts: object) -> Rule:
    along = _axis(shape, axis, "axis")
    return Rule("split", axis=along, counts=_cut(shape[along], counts, size))


MAKERS: dict[str, Callable[..., Rule]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "broadcast": _broadcast,
    "shift": _shift,
    "replicate": _replicate,
    "split": _split,
}


# The next three pass plain values by themselves, since the compiler follows no call out of here.


def _integer(value: Any, argument: str) -> int:
    return value if type(value) is int else integer(argument, value)


def _flag(value: Any, argument: str) -> bool:
    return value if type(value) is bool else flag(value, argument)


def _is_mean(op: object) -> bool:
    name = op if isinstance(op, str) else name_foreign_op(op)
    if name not in ("sum", "mean"):
        raise ValueError(f"op must be 'sum' or 'mean' to be differentiated, not {op!r}")
    return name == "mean"


def _axis(shape: Shape, value: object, argument: str) -> int:
    axis, ndim = _integer(value, argument), len(shape)
    if ndim == 0:
        raise ValueError(f"a 0-d array has no {argument} {axis} to cut along")
    if not -ndim <= axis < ndim:
        raise ValueError(f"{argument} must be from {-ndim} to {ndim - 1}, not {axis}")
    return axis % ndim


def _counts(values: Any, size: int, argument: str) -> tuple[int, ...]:
    """Their values may be symbolic, and so are checked when the call runs."""
    if values is None:
        return ()
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, (list, tuple)) or len(values) != size:
        values = listed(values, argument, size)
    return tuple([_integer(each, f"each of {argument}") for each in values])


def _cut(length: int, counts: object, size: int) -> tuple[int, ...]:
    if counts is None:  # As np.array_split does.
        return tuple([(length + size - 1 - rank) // size for rank in range(size)])
    return _counts(counts, size, "counts")
