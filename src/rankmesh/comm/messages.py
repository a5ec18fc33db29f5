"""A communicator's point-to-point messages."""

from typing import Any

from rankmesh._native import Family
from rankmesh.comm.base import Base
from rankmesh.core.arguments import ANY, Wildcard, rank_in
from rankmesh.core.methods import planned
from rankmesh.core.plans import NOBODY, MessagePlan, Plan
from rankmesh.engines.contract import WILDCARD, Subcontext

Source = int | Wildcard | None
Tag = int | Wildcard


class Messages(Base):
    """A peer of None, such as the edge of a grid, does nothing and gives None."""

    @planned(Family.messages)
    def send(self, x: Any, dest: int | None, tag: int = 0) -> Plan:
        """Returns once `x` may be reused. The message then arrives even if this rank exits."""
        return self._plan_message(dest=dest)

    @planned(Family.messages, async_op=True)
    def isend(self, x: Any, dest: int | None, tag: int = 0) -> Plan:
        """Starts a `send`."""
        return self._plan_message(dest=dest)

    @planned(Family.messages)
    def recv(
        self, source: Source = ANY, tag: Tag = ANY, *, out: Any = None, return_status: bool = False
    ) -> Plan:
        """The next array from `source` with `tag`, and its `Status` too if asked.

        Messages from one sender that match are received in the order sent. One that does not fit
        `out` raises MismatchError and stays queued.
        """
        return self._plan_message(source=source, any_tag=True, wants_status=bool(return_status))

    @planned(Family.messages, async_op=True)
    def irecv(
        self, source: Source = ANY, tag: Tag = ANY, *, out: Any = None, return_status: bool = False
    ) -> Plan:
        """Starts a `recv`. The request can be cancelled, and has a `status` once it is done."""
        return self._plan_message(source=source, any_tag=True, wants_status=bool(return_status))

    @planned(Family.messages)
    def send_object(self, obj: Any, dest: int | None, tag: int = 0) -> Plan:
        """Like `send`, for any picklable object."""
        return self._plan_message(dest=dest, pickles=True)

    @planned(Family.messages)
    def recv_object(
        self, source: Source = ANY, tag: Tag = ANY, *, return_status: bool = False
    ) -> Plan:
        """Like `recv`, for what `send_object` sent."""
        return self._plan_message(
            source=source, any_tag=True, pickles=True, wants_status=bool(return_status)
        )

    @planned(Family.messages)
    def sendrecv(
        self,
        x: Any,
        *,
        dest: int | None,
        source: Source,
        tag: int = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Plan:
        """Sends `x` to `dest` while receiving from `source`, both with `tag`. `out=x` works."""
        return self._plan_message(dest=dest, source=source)

    @planned(Family.messages)
    def probe(self, source: Source = ANY, tag: Tag = ANY, *, block: bool = True) -> Plan:
        """Describes the message that `recv` would take, and leaves it queued.

        With `block=False` it gives None if there is none yet.
        """
        return self._plan_message(
            source=source, any_tag=True, peeks=True, polls=not block, wants_status=True
        )

    @planned(Family.messages, async_op=True)
    def _isend_in(self, subcontext: Subcontext, x: Any, dest: int | None, tag: int) -> Plan:
        """`isend` in another subcontext than the communicator's own."""
        return self._plan_message(subcontext, dest=dest)

    @planned(Family.messages)
    def _recv_in(self, subcontext: Subcontext, source: Source, tag: int) -> Plan:
        return self._plan_message(subcontext, source=source, any_tag=True)

    def _plan_message(
        self,
        subcontext: Subcontext | None = None,
        *,
        dest: object = None,
        source: object = None,
        **flags: bool,
    ) -> Plan:
        engine = self._live()
        sender = (
            NOBODY
            if source is None
            else WILDCARD
            if source is ANY
            else self._peer(source, "source")
        )
        receiver = NOBODY if dest is None else self._peer(dest, "dest")
        subcontext = self._subcontext if subcontext is None else subcontext
        return MessagePlan(
            engine, self._stall_timeout, subcontext, dest=receiver, source=sender, **flags
        )

    def _peer(self, rank: object, argument: str) -> int:
        """The engine's rank for a peer."""
        return rank_in(self.size, rank, argument)
