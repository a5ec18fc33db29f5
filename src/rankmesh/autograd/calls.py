"""One call or one of its derivatives, as both bindings run it."""

from typing import Any

from rankmesh._native import Kind
from rankmesh.autograd.arguments import MAKERS, Shape
from rankmesh.autograd.maps import MAPS
from rankmesh.autograd.rules import LOCAL, Rule, adjoint
from rankmesh.autograd.serials import compare, lineage, take_number
from rankmesh.autograd.sites import Site, caller_at
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.calls import Purpose
from rankmesh.diagnostics.derivatives import Serial
from rankmesh.errors import MismatchError

_ABOUT_LENGTHS = (
    "In compiled code, all ranks must pass one shape, unless counts gives every rank's length "
    "(for all_to_all, recv_counts)."
)


class Call:
    """Attributes:
    rule: Once the call has run, it has the lengths that arrived.
    site: The forward call's line, unless that is on the stack.
    serial: A forward call gets one by running. A derivative starts with its origin's.
    """

    __slots__ = ("comm", "rule", "serial", "site")

    def __init__(
        self, comm: Communicator, rule: Rule, site: Site | None = None, serial: Serial | None = None
    ) -> None:
        self.comm, self.rule, self.site, self.serial = comm, rule, site, serial

    def __repr__(self) -> str:
        return f"{self.rule.name}({self.comm.name!r})"

    def backward(self) -> "Call":
        assert self.serial
        return Call(self.comm, adjoint(self.rule), self.site, self.serial.derived(False))

    def tangent(self) -> "Call":
        assert self.serial
        return Call(self.comm, self.rule, self.site, self.serial.derived(True))

    def run(self, x: Any, xp: Any) -> Any:
        return caller_at(self.site)(self._run, x, xp) if self.site else self._run(x, xp)

    def _run(self, x: Any, xp: Any) -> Any:
        comm, rule, serial = self.comm, self.rule, self.serial
        if serial and rule.name in LOCAL:  # Some ranks may rightly skip it, so it is not counted.
            return self.move(x, xp)
        if serial:
            compare(comm, serial)
        y = self.move(x, xp)
        self.serial = Serial(*take_number(comm, rule), *(serial[2:] if serial else lineage(rule)))
        return y

    def move(self, x: Any, xp: Any, out: Any = None) -> Any:
        """The linear map alone."""
        rule = self.rule
        try:
            y, arrived = MAPS[rule.name](rule, x, self.comm, xp, out)
        except MismatchError as error:
            if rule.recv_counts and not self.serial:
                error.add_note(_ABOUT_LENGTHS)
            raise
        if arrived and not rule.recv_counts:
            self.rule = rule._replace(recv_counts=tuple(arrived))
        return y


def make_rule(function: str, shape: Shape, comm: Communicator, arguments: tuple[Any, ...]) -> Rule:
    """For a call that is about to run, whose peers must hear if its arguments are bad."""
    try:
        return MAKERS[function](shape, comm.rank, comm.size, *arguments)
    except (TypeError, ValueError) as error:
        refuse(function, comm, error)
        raise


def refuse(function: str, comm: Communicator, error: Exception) -> None:
    if function == "shift":
        comm._refuse(Kind.all_to_all, Purpose.shift, error)
    elif function not in LOCAL:
        comm._refuse(Kind[function], Purpose.ARRAYS, error)
