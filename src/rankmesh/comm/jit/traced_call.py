"""A call as it is recorded in a traced function, and how Python makes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from rankmesh._native import CompiledCall, Family, Op
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.comm.base import Base
from rankmesh.core.arguments import ANY
from rankmesh.core.plans import CollectivePlan, Plan
from rankmesh.engines.contract import WILDCARD

MESSAGES = ("send", "recv", "sendrecv")
_AXES = ("axis", "split_axis", "concat_axis")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    def stand_in(self) -> Array:
        """An array for the validators, which takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def with_length(self, axis: int, length: int) -> Spec:
        return Spec((*self.shape[:axis], length, *self.shape[axis + 1 :]), self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class TracedCall:
    """Attributes:
    x, out: What this rank sends and what it gets, if anything.
    keywords: The method's other arguments. Axes count from the front.
    """

    comm: Base
    method: Any
    x: Spec | None
    out: Spec | None
    keywords: Mapping[str, Any]
    site: tuple[bytes, int]

    def __repr__(self) -> str:
        keywords = "".join(f", {key}={value!r}" for key, value in self.keywords.items())
        return f"{self.method.__name__}({self.comm.name!r}{keywords})"

    @property
    def family(self) -> Family:
        return Family.messages if self.method.__name__ in MESSAGES else Family.arrays

    @property
    def can_work_in_place(self) -> bool:
        """That saves memory and, in a loop, a copy. XLA copies an `x` that it needs afterwards."""
        return self.method.__name__ == "all_reduce" and self.x == self.out

    def batched(self, length: int) -> TracedCall:
        """One call for a whole batch, which is a new first axis."""
        x, out = (each and Spec((length, *each.shape), each.dtype) for each in (self.x, self.out))
        axes = {key: self.keywords[key] + 1 for key in _AXES if key in self.keywords}
        return replace(self, x=x, out=out, keywords={**self.keywords, **axes})

    def compile(self) -> CompiledCall:
        x, out = (each.stand_in() if each else None for each in (self.x, self.out))
        counts, tag = self.keywords.get("counts"), self.keywords.get("tag", 0)
        bounds = [0, *accumulate(counts)] if counts else []
        expected = self.keywords.get("recv_counts") or []
        tag = WILDCARD if tag is ANY else tag
        return CompiledCall(self, self.comm._plans, x, out, bounds, expected, tag, *self.site)

    def make_plan(self) -> Plan | None:
        """None if native code cannot fill `out` by itself."""
        plan: Plan = self.method.__wrapped__(self.comm, **self._with(self.x and self.x.stand_in()))
        if isinstance(plan, CollectivePlan) and plan.call.op is not Op.none:
            is_converted = self.out and self.out.dtype != plan.folded_dtype
            if plan.call.op is Op.custom or is_converted:
                return None
        return plan

    def perform(self, x: Any, out: Array | None) -> None:
        if out is None:
            self.method(self.comm, **self._with(x))
        elif "op" in self.keywords:  # JAX may have a narrower dtype than the fold.
            out[...] = self.method(self.comm, **self._with(x))
        else:
            self.method(self.comm, **self._with(x), out=out)

    def _with(self, x: Any) -> Mapping[str, Any]:
        if self.method.__name__ in ("barrier", "recv"):
            return self.keywords
        return {"x": x, **self.keywords}
