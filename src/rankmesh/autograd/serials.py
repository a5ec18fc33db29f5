"""Keeps the derivatives of two calls from matching each other.

Two backward calls of one shape look alike to the ranks' usual comparison. So every forward call
gets a serial number, and before a derivative moves any data, the ranks compare the numbers.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rankmesh._native import Family, Kind
from rankmesh.autograd.rules import LOCAL, Rule
from rankmesh.comm import validation
from rankmesh.comm.communicator import Communicator
from rankmesh.core.methods import planned
from rankmesh.core.plans import Plan
from rankmesh.diagnostics.calls import Purpose
from rankmesh.diagnostics.derivatives import FUNCTIONS, Serial

_latest: WeakKeyDictionary[Communicator, tuple[int, int]] = WeakKeyDictionary()
_COLLECTIVES_LIMIT, _SINCE_LIMIT = 2**31, 2**16  # So that a serial fits int32, and a shape.
_FUNCTION_NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}
_FUNCTION_NUMBERS |= {
    f"{name}_replicated": _FUNCTION_NUMBERS[name] for name in ("all_reduce", "all_gather")
}


def latest_number(comm: Communicator) -> tuple[int, int]:
    """The first two fields of the latest call's serial."""
    return _latest.get(comm, (0, 0))


def take_number(comm: Communicator, rule: Rule) -> tuple[int, int]:
    """Local calls count apart, so one that only some ranks make matters only until a collective."""
    collectives, since = latest_number(comm)
    if rule.name in LOCAL:
        number = collectives, (since + 1) % _SINCE_LIMIT
    else:
        number = (collectives + 1) % _COLLECTIVES_LIMIT, 0
    _latest[comm] = number
    return number


def lineage(rule: Rule) -> tuple[int, int]:
    """The other two fields, for a forward call."""
    return _FUNCTION_NUMBERS[rule.name], 1


def compare(comm: Communicator, serial: Serial) -> None:
    _compare_shapes(comm, np.empty((0, *serial), np.uint8))


@planned(Family.arrays, kind=Kind.all_reduce, purpose=Purpose.derivative)
def _compare_shapes(comm: Communicator, x: Any) -> Plan:
    """The shape of an empty array is compared in native code, and a new one needs no new plan."""
    plan = validation.reduction(comm, Kind.all_reduce, x, "sum")
    plan.call = plan.call._replace(purpose=Purpose.derivative)
    return plan
