"""The gradient rules. Each call is a linear map of all ranks' arrays, and its backward the adjoint.

torch.compile traces this file, so lengths may be symbolic, and nothing here may branch on one.
"""

from collections.abc import Sequence
from typing import NamedTuple

_PAIRS = {
    "all_reduce": "all_reduce",
    "all_gather": "reduce_scatter",
    "all_to_all": "all_to_all",
    "broadcast": "reduce",
    "shift": "shift",
    # Where all ranks hold the same array, and it counts once.
    "replicate": "all_reduce_replicated",
    "split": "all_gather_replicated",
}
ADJOINTS = _PAIRS | {second: first for first, second in _PAIRS.items()}

LOCAL = ("replicate", "split")  # These do not communicate.
_CUT = ("reduce_scatter", "split", "all_to_all")
_JOINED = ("all_gather", "all_gather_replicated", "all_to_all")
WITH_LENGTHS = (*_JOINED, "shift")  # The shape of their result depends on `recv_counts`.


class Rule(NamedTuple):
    """One linear map, as one rank sees it.

    Attributes:
        name: A key of ADJOINTS.
        mean: The result is divided by the number of ranks.
        axis, counts: Along which `x` is cut, and the pieces' lengths.
        join_axis, recv_counts: Along which the result is joined, and the pieces' lengths, or
            nothing if they are not known yet. For a shift, each list has one length: that of `x`,
            and that of the result.
    """

    name: str
    mean: bool = False
    axis: int = 0
    join_axis: int = 0
    root: int = 0
    steps: int = 0
    periodic: bool = False
    counts: Sequence[int] = ()
    recv_counts: Sequence[int] = ()


def adjoint(rule: Rule) -> Rule:
    """It joins where `rule` cuts, cuts where `rule` joins, and shifts the other way."""
    name, mean, axis, join_axis, root, steps, periodic, counts, recv_counts = rule
    return Rule(ADJOINTS[name], mean, join_axis, axis, root, -steps, periodic, recv_counts, counts)


def assuming_like_ranks(rule: Rule, shape: Sequence[int], rank: int, size: int) -> Rule:
    """For a tracer, which needs the result's shape first: all ranks are taken to pass this shape.

    The lengths are checked when the call runs.
    """
    if len(rule.recv_counts) > 0:
        return rule
    if rule.name == "shift":
        return rule._replace(recv_counts=rule.counts)
    if rule.name == "all_to_all" and rule.axis == rule.join_axis:
        return rule._replace(recv_counts=(rule.counts[rank],) * size)
    if rule.name in _JOINED:
        return rule._replace(recv_counts=(shape[rule.join_axis],) * size)
    return rule


def result_shape(rule: Rule, shape: Sequence[int], rank: int) -> tuple[int, ...]:
    result = list(shape)
    is_joined = rule.name in WITH_LENGTHS
    if rule.name in _CUT and not (is_joined and rule.axis == rule.join_axis):
        result[rule.axis] = rule.counts[rank]
    if is_joined:
        result[rule.join_axis] = sum(rule.recv_counts)
    return tuple(result)
