"""One call or one of its derivatives, as both bindings run it."""

from typing import Any

from rankmesh._native import Kind
from rankmesh.autograd.arguments import Shape
from rankmesh.autograd.plans import PLAIN_TYPES, RulePlan, make_plan, make_plan_once
from rankmesh.autograd.rules import LOCAL, Rule
from rankmesh.autograd.serials import compare, lineage, take_number
from rankmesh.autograd.sites import Site, caller_at
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.calls import Purpose
from rankmesh.diagnostics.derivatives import Serial, SerialFields, derive
from rankmesh.errors import MismatchError

_ABOUT_LENGTHS = (
    "In compiled code, all ranks must pass one shape, unless counts gives every rank's length "
    "(for all_to_all, recv_counts)."
)


class Call:
    """Attributes:
    plan: Once the call has run, its rule has the lengths that arrived.
    site: The forward call's line, unless that is on the stack.
    """

    __slots__ = ("_serial", "comm", "plan", "site")

    def __init__(
        self,
        comm: Communicator,
        rule: Rule | RulePlan,
        site: Site | None = None,
        serial: SerialFields | None = None,
    ) -> None:
        self.plan = rule if isinstance(rule, RulePlan) else RulePlan(rule, comm.rank, comm.size)
        self.comm = comm
        self.site = site
        self._serial = serial

    def __repr__(self) -> str:
        return f"{self.rule.name}({self.comm.name!r})"

    @property
    def rule(self) -> Rule:
        return self.plan.rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self.plan = RulePlan(rule, self.comm.rank, self.comm.size)

    @property
    def serial(self) -> Serial | None:
        """A forward call gets one by running. A derivative starts with its origin's."""
        return Serial(*self._serial) if self._serial else None

    def backward(self) -> "Call":
        assert self._serial
        return Call(self.comm, self.plan.adjoint(), self.site, derive(self._serial, False))

    def tangent(self) -> "Call":
        assert self._serial
        return Call(self.comm, self.plan, self.site, derive(self._serial, True))

    def run(self, x: Any, xp: Any) -> Any:
        return caller_at(self.site)(self._run, x, xp) if self.site else self._run(x, xp)

    def _run(self, x: Any, xp: Any) -> Any:
        comm, plan, serial = self.comm, self.plan, self._serial
        if serial and plan.is_local:  # Some ranks may rightly skip it, so it is not counted.
            return self.move(x, xp)
        if serial:
            compare(comm, serial)
        y = self.move(x, xp)
        collectives, since = take_number(comm, plan.rule)
        function, derivation = (serial[2], serial[3]) if serial else lineage(plan.rule)
        self._serial = collectives, since, function, derivation
        return y

    def move(self, x: Any, xp: Any, out: Any = None) -> Any:
        """The linear map alone."""
        plan = self.plan
        try:
            y = plan.map(x, self.comm, xp, out)
        except MismatchError as error:
            if plan.rule.recv_counts and not self._serial:
                error.add_note(_ABOUT_LENGTHS)
            raise
        if plan.lacks_lengths:
            y, arrived = y
            self.plan = plan.with_lengths(arrived)
        return y


def make_rule(
    function: str, shape: Shape, comm: Communicator, arguments: tuple[Any, ...], keep: bool = False
) -> RulePlan:
    """For a call that is about to run, whose peers must hear if its arguments are bad.

    `keep` caches it, which is not for code that a compiler may trace.
    """
    make = make_plan_once if keep and PLAIN_TYPES.issuperset(map(type, arguments)) else make_plan
    try:
        return make(function, shape, comm.rank, comm.size, *arguments)
    except (TypeError, ValueError) as error:
        refuse(function, comm, error)
        raise


def refuse(function: str, comm: Communicator, error: Exception) -> None:
    if function == "shift":
        comm._refuse(Kind.all_to_all, Purpose.shift, error)
    elif function not in LOCAL:
        comm._refuse(Kind[function], Purpose.ARRAYS, error)
