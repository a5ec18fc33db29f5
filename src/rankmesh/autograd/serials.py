"""Keeps the derivatives of two calls from matching each other.

Two backward calls of one shape look alike to the ranks' usual comparison. So every forward call
gets a serial number, and before a derivative moves any data, the ranks compare the numbers.
"""

from typing import Any

import numpy as np

from rankmesh._native import Family, Kind
from rankmesh.autograd.rules import LOCAL, Rule
from rankmesh.comm.communicator import Communicator
from rankmesh.core.methods import planned
from rankmesh.core.plans import CollectivePlan, Plan
from rankmesh.diagnostics.calls import Call, Purpose
from rankmesh.diagnostics.derivatives import FUNCTIONS, SerialFields

_LATEST = "_latest_autograd_number"  # An attribute of the communicator.
_COLLECTIVES_LIMIT, _SINCE_LIMIT = 2**31, 2**16  # So that a serial fits int32, and a shape.
_LINEAGES = {name: (number, 1) for number, name in enumerate(FUNCTIONS)}
_LINEAGES |= {f"{name}_replicated": _LINEAGES[name] for name in ("all_reduce", "all_gather")}
_BYTE = np.dtype(np.uint8)


def latest_number(comm: Communicator) -> tuple[int, int]:
    """The first two fields of the latest call's serial."""
    number: tuple[int, int] = comm.__dict__.get(_LATEST, (0, 0))
    return number


def take_number(comm: Communicator, rule: Rule) -> tuple[int, int]:
    """Local calls count apart, so one that only some ranks make matters only until a collective."""
    collectives, since = latest_number(comm)
    if rule.name in LOCAL:
        number = collectives, (since + 1) % _SINCE_LIMIT
    else:
        number = (collectives + 1) % _COLLECTIVES_LIMIT, 0
    comm.__dict__[_LATEST] = number
    return number


def lineage(rule: Rule) -> tuple[int, int]:
    """The other two fields, for a forward call."""
    return _LINEAGES[rule.name]


def compare(comm: Communicator, serial: SerialFields) -> None:
    collectives, since, function, derivation = serial
    empty = np.empty((0, collectives, since, function, derivation), _BYTE)
    _compare_shapes(comm, empty, empty)


@planned(Family.arrays, kind=Kind.all_gather, purpose=Purpose.derivative)
def _compare_shapes(comm: Communicator, x: Any, out: Any) -> Plan:
    """The shape of an empty array is compared in native code, and a new one needs no new plan."""
    call = Call(Kind.all_gather, Purpose.derivative)
    return CollectivePlan(comm._engine_for(call.kind), comm._stall_timeout, call)
