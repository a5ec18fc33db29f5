"""What follows from a call's signature, and how to run it where native code cannot.

Native code copies a plan's attributes once. It then needs the methods only for a call that is
traced, takes long or fails, or moves large arrays between hosts. On an engine with no native team
they carry every call. `operands` are what native code has read and checked for one call.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rankmesh._native import Kind, Op, Operation, Team, write_record
from rankmesh.buffers.ops import CustomOp
from rankmesh.core.request import Status, status_of
from rankmesh.diagnostics.calls import (
    JOINED,
    Call,
    Purpose,
    describe_call,
    describe_message_call,
)
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.background import background
from rankmesh.engines.composite import Steps, Task, Together
from rankmesh.engines.contract import WILDCARD, Arrival, Engine, Subcontext, Transfer
from rankmesh.engines.waiting import complete, poll
from rankmesh.errors import Error, PeerError

if TYPE_CHECKING:
    from rankmesh.buffers.dtypes import DType

NOBODY = -2  # A peer of None.
Operands = tuple[Any, ...]


def refuse(engine: Engine, kind: Kind, purpose: Purpose, error: BaseException) -> None:
    """Joins a collective with an error in place of a call, so peers hear why and stay in step."""
    note = name_error(error).encode(errors="replace")
    background.keep(engine.collective(Call(kind, purpose, refused=True, note=note)))


class Plan(ABC):
    team: Team | None = None  # On which native code runs the call itself.

    def __init__(self, engine: Engine, stall_timeout: float) -> None:
        self.engine = engine
        self.stall_timeout = stall_timeout
        self.is_traced = engine.tracer is not None
        self.has_timeout = bool(engine.settings.timeout) or stall_timeout < float("inf")

    @abstractmethod
    def _start(self, operands: Operands) -> Transfer[Any]: ...

    @abstractmethod
    def _describe(self, operands: Operands) -> str: ...

    def _resume(self, operations: Sequence[Operation]) -> Transfer[Any]:
        return self.engine.resume(operations[0])

    def start(self, operands: Operands) -> Transfer[Any]:
        transfer = self._start(operands)
        transfer.stall_timeout = self.stall_timeout
        return transfer

    def resume(self, operations: Sequence[Operation]) -> Transfer[Any]:
        """The transfer for what native code has started."""
        transfer = self._resume(operations)
        transfer.stall_timeout = self.stall_timeout
        return transfer

    def _carry_on(self, operands: Operands, operation: Operation) -> Transfer[Any]:
        raise NotImplementedError

    def carry_on(self, operands: Operands, operation: Operation) -> Transfer[Any]:
        """Likewise, for a collective across hosts that may be too large for native code."""
        transfer = self._carry_on(operands, operation)
        transfer.stall_timeout = self.stall_timeout
        return transfer

    def wait(self, transfer: Transfer[Any]) -> Any:
        return complete(transfer)

    def fail_to_start(self, error: BaseException) -> None:
        """After a signal's handler has raised in `start`, the call may be half made."""
        if not isinstance(error, Error):
            self.engine.revoke(error)

    def begin_span(
        self, operands: Operands, blocking: bool
    ) -> Callable[[BaseException | None], None]:
        assert self.engine.tracer
        return self.engine.tracer.begin(self._describe(operands), self.engine.label, blocking)


class CollectivePlan(Plan):
    """Its operands are `x`, `out`, the bounds, the expected lengths, `op` and the caller's `x`."""

    # Of a reduction: what the caller gets, what is folded into, and what `x` must first become.
    result_dtype: DType
    folded_dtype: DType
    converted_dtype: DType | None = None
    tree: tuple[Op, int] | None = (
        None  # If it gathers the heads of trees: their op, and root or -1.
    )

    def __init__(self, engine: Engine, stall_timeout: float, call: Call) -> None:
        """`call` has no arrays."""
        super().__init__(engine, stall_timeout)
        self.call = call
        self.team = engine.team
        kind, is_root = call.kind, engine.rank == call.root
        self.sends = is_root if kind in (Kind.broadcast, Kind.scatter) else kind is not Kind.barrier
        self.receives = is_root if kind in (Kind.gather, Kind.reduce) else kind is not Kind.barrier
        if kind is Kind.exclusive_scan:
            self.receives = engine.rank > 0
        self._is_joined = kind in JOINED

    def _call_for(self, operands: Operands) -> Call:
        x, out, bounds, expected, op, like = operands
        kind, purpose, _, _, code, root, axis, join_axis, _, _, wants_counts, *_ = self.call
        if self._is_joined and not x.array.ndim:
            x = x._replace(array=x.array.reshape(1))
        call = Call(
            kind, purpose, x, out, code, root, axis, join_axis, bounds, expected, wants_counts
        )
        if code is not Op.custom:
            return call
        function = CustomOp(op, x, like)
        return call._replace(function=function, note=function.note, op_name=function.digest)

    def _start(self, operands: Operands) -> Transfer[Arrival]:
        return self.engine.collective(self._call_for(operands))

    def _carry_on(self, operands: Operands, operation: Operation) -> Transfer[Arrival]:
        return self.engine.carry_on(self._call_for(operands), operation)

    def fail_to_start(self, error: BaseException) -> None:
        if isinstance(error, MemoryError):  # The collective has not been issued.
            refuse(self.engine, self.call.kind, self.call.purpose, error)
        else:
            super().fail_to_start(error)

    def _describe(self, operands: Operands) -> str:
        call = self._call_for(operands)
        return describe_call(write_record(call), self.engine.size, call.note)

    # The next three serve native code while it folds by a user's function.

    def custom_op(self, operands: Operands) -> CustomOp:
        x, _, _, _, op, like = operands
        return CustomOp(op, x, like)

    def wait_for_step(self, operation: Operation, operands: Operands) -> None:
        def steps() -> Steps[None]:
            yield self.engine.resume(operation)

        description = self._describe(operands)
        task = Task(self.engine, steps(), lambda: description)
        task.stall_timeout = self.stall_timeout
        complete(task)

    def break_engine(self, reason: BaseException) -> None:
        self.engine.revoke(reason)


class MessagePlan(Plan):
    """A send, a receive, a probe, or a send and a receive. Its operands are `x`, `out` and the tag.

    Attributes:
        dest, source: The engine's ranks, WILDCARD or NOBODY.
        any_tag: It receives and nothing else, so its tag may be ANY.
        source_shift: From the engine's rank of a sender to the caller's number for it.
    """

    def __init__(
        self,
        engine: Engine,
        stall_timeout: float,
        subcontext: Subcontext,
        *,
        dest: int = NOBODY,
        source: int = NOBODY,
        any_tag: bool = False,
        pickles: bool = False,
        peeks: bool = False,
        polls: bool = False,
        wants_status: bool = False,
    ) -> None:
        super().__init__(engine, stall_timeout)
        self.subcontext, self.dest, self.source = subcontext, dest, source
        self.any_tag, self.wants_status = any_tag, wants_status
        self.pickles, self.peeks, self.polls = pickles, peeks, polls
        self.team = engine.message_team
        self.source_shift = -engine.first_peer

    def _start(self, operands: Operands) -> Transfer[Any]:
        engine, (x, out, tag) = self.engine, operands
        if self.source == NOBODY:
            return engine.send(x, self.dest, tag, self.subcontext)
        receive = engine.receive(
            out, self.source, tag, self.subcontext, pickle=self.pickles, peek=self.peeks
        )
        if self.any_tag:
            return receive
        try:
            parts = [receive, engine.send(x, self.dest, tag, self.subcontext)] if x else [receive]
            return Together(engine, parts, lambda: self._describe_both(tag))
        except BaseException as error:
            receive.abandon(error)
            raise

    def _resume(self, operations: Sequence[Operation]) -> Transfer[Any]:
        parts = [self.engine.resume(operation) for operation in operations]
        if self.source == NOBODY or self.any_tag:
            return parts[0]
        address, site = operations[0].address, operations[0].site
        assert address
        return Together(self.engine, parts, lambda: self._describe_both(address[2]), site)

    def wait(self, transfer: Transfer[Any]) -> Any:
        """None if a probe that must not wait has found nothing."""
        if not self.polls:
            return complete(transfer)
        try:
            found = poll(transfer) or not transfer.cancel()
        except BaseException as error:
            transfer.abandon(error)
            raise
        if not (found and transfer.done()):
            return None
        failure = transfer.error()  # A peer that has simply finished has no more messages.
        return None if isinstance(failure, PeerError) and failure._is_orderly else transfer.result()

    def fail_to_start(self, error: BaseException) -> None:
        """The engine has seen to it, and a message that was never begun leaves nobody waiting."""

    def status_of(self, arrival: Arrival) -> Status:
        return status_of(arrival, arrival.source - self.engine.first_peer)

    def _describe(self, operands: Operands) -> str:
        (x, _, tag), shown = operands, self.engine.peer_as_shown
        if self.source == NOBODY:
            return describe_message_call("send", shown(self.dest), tag, x.spec)
        if not self.any_tag:
            return self._describe_both(tag)
        name = "probe" if self.peeks else "recv_object" if self.pickles else "recv"
        return describe_message_call(name, shown(self.source), tag, None)

    def _describe_both(self, tag: int) -> str:
        shown = self.engine.peer_as_shown
        source = "rankmesh.ANY" if self.source == WILDCARD else shown(self.source)
        dest = None if self.dest == NOBODY else shown(self.dest)
        return f"sendrecv({dest=}, source={source}, {tag=})"
