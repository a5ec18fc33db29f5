"""Keeps what follows from a call's signature, since a training loop repeats its calls."""

from functools import lru_cache
from typing import Any

from rankmesh.autograd.arguments import MAKERS, Shape
from rankmesh.autograd.maps import MAPS
from rankmesh.autograd.rules import LOCAL, WITH_LENGTHS, Rule, adjoint

# The arguments that `make_plan_once` takes. They cannot change, and unlike (1,) and (1.0,), two of
# one type are equal only if they mean the same.
PLAIN_TYPES = frozenset([int, bool, str, type(None)])


class RulePlan:
    """A rule with its map, for one rank. It holds no communicator, so any number may share it."""

    __slots__ = ("_adjoint", "_latest", "_place", "is_local", "lacks_lengths", "map", "rule")

    def __init__(self, rule: Rule, rank: int, size: int) -> None:
        self.rule, self.map = rule, MAPS[rule.name](rule, rank, size)
        self.is_local = rule.name in LOCAL
        self.lacks_lengths = rule.name in WITH_LENGTHS and not rule.recv_counts
        self._place = rank, size
        self._adjoint: RulePlan | None = None
        self._latest: tuple[list[int], RulePlan] | None = None

    def adjoint(self) -> "RulePlan":
        if self._adjoint is None:
            self._adjoint = RulePlan(adjoint(self.rule), *self._place)
        return self._adjoint

    def with_lengths(self, arrived: list[int]) -> "RulePlan":
        latest = self._latest  # Read once: another thread may have the same plan.
        if latest is None or latest[0] != arrived:
            rule = self.rule._replace(recv_counts=tuple(arrived))
            latest = self._latest = arrived, RulePlan(rule, *self._place)
        return latest[1]


def make_plan(function: str, shape: Shape, rank: int, size: int, *arguments: Any) -> RulePlan:
    return RulePlan(MAKERS[function](shape, rank, size, *arguments), rank, size)


make_plan_once = lru_cache(maxsize=1024, typed=True)(make_plan)
