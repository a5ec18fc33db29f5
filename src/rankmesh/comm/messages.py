"""A communicator's point-to-point messages."""

from collections.abc import Callable
from typing import Any

from rankmesh.buffers.buffer import Buffer, as_input, as_output, pickled, unpickled
from rankmesh.comm.arguments import ANY, Wildcard, rank_in, tag_of
from rankmesh.comm.base import Base
from rankmesh.comm.doors import with_door
from rankmesh.comm.preparation import deliver, no_result
from rankmesh.comm.request import Request, Status, status_of
from rankmesh.engines.composite import Together
from rankmesh.engines.contract import WILDCARD, Arrival, Lane, Transfer
from rankmesh.engines.waiting import poll
from rankmesh.errors import PeerError

Source = int | Wildcard | None
Tag = int | Wildcard


class Messages(Base):
    """A peer of None, such as the edge of a grid, does nothing and gives None."""

    _lane = Lane.USER

    @with_door
    def send(self, x: Any, dest: int | None, tag: int = 0) -> None:
        """Returns once `x` may be reused. The message then arrives even if this rank exits."""
        if self._shortcuts.send(self, x, dest, tag, self._lane) is NotImplemented:
            self._send(as_input, x, dest, tag, False)

    def isend(self, x: Any, dest: int | None, tag: int = 0) -> Request[None]:
        """Starts a `send`."""
        request: Request[None] = self._starters.send(self, x, dest, tag, self._lane)
        if request is NotImplemented:
            request = self._send(as_input, x, dest, tag, True)
        return request

    @with_door
    def recv(
        self, source: Source = ANY, tag: Tag = ANY, *, out: Any = None, return_status: bool = False
    ) -> Any:
        """The next array from `source` with `tag`, and its `Status` too if asked.

        Messages from one sender that match are received in the order sent. One that does not fit
        `out` raises MismatchError and stays queued.
        """
        if not return_status:
            result = self._shortcuts.recv(self, source, tag, out, ANY, self._lane)
            if result is not NotImplemented:
                return result
        return self._receive(source, tag, out, return_status, async_op=False)

    def irecv(
        self, source: Source = ANY, tag: Tag = ANY, *, out: Any = None, return_status: bool = False
    ) -> Request[Any]:
        """Starts a `recv`. The request can be cancelled, and has a `status` once it is done."""
        request: Request[Any] = NotImplemented
        if not return_status:
            request = self._starters.recv(self, source, tag, out, ANY, self._lane)
        if request is NotImplemented:
            request = self._receive(source, tag, out, return_status, async_op=True)
        return request

    def send_object(self, obj: Any, dest: int | None, tag: int = 0) -> None:
        """Like `send`, for any picklable object."""
        self._send(pickled, obj, dest, tag, False)

    def recv_object(
        self, source: Source = ANY, tag: Tag = ANY, *, return_status: bool = False
    ) -> Any:
        """Like `recv`, for what `send_object` sent."""
        return self._receive(source, tag, None, return_status, async_op=False, pickle=True)

    def sendrecv(
        self,
        x: Any,
        *,
        dest: int | None,
        source: Source,
        tag: int = 0,
        out: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Sends `x` to `dest` while receiving from `source`, both with `tag`. `out=x` works."""
        if source is None:
            return self._send(as_input, x, dest, tag, async_op)
        engine = self._live()
        limit = engine.settings.max_message_bytes
        sender, tag = self._source(source), tag_of(tag)
        receiver = None if dest is None else self._peer(dest, "dest")
        target = None if out is None else as_output(out, limit)
        outgoing = None if dest is None else as_input(x, limit).apart_from(target)

        def start() -> Transfer[list[Any]]:
            parts = [engine.receive(target, sender, tag, self._lane)]
            if outgoing and receiver is not None:
                parts.append(engine.send(outgoing, receiver, tag, self._lane))
            return Together(engine, parts, lambda: f"sendrecv({dest=}, {source=}, {tag=})")

        return self._run(start, lambda arrivals: deliver(arrivals[0], x, out, target), async_op)

    def probe(self, source: Source = ANY, tag: Tag = ANY, *, block: bool = True) -> Status | None:
        """Describes the message that `recv` would take, and leaves it queued.

        With `block=False` it gives None if there is none yet.
        """
        engine = self._live()
        if source is None:
            return None
        sender, tag = self._source(source), tag_of(tag, wildcard=True)

        def start() -> Transfer[Arrival]:
            return engine.receive(None, sender, tag, self._lane, peek=True)

        if block:
            status: Status = self._run(start, self._status, False)
            return status
        look = start()
        try:
            found = poll(look) or not look.cancel()
        except BaseException as error:
            look.abandon(error)
            raise
        try:
            return self._status(look.result()) if found and look.done() else None
        except PeerError as error:
            if error._is_orderly:  # A peer that has simply finished has no more messages.
                return None
            raise

    def _peer(self, rank: object, argument: str) -> int:
        """The engine's rank for a peer."""
        return rank_in(self.size, rank, argument)

    def _source(self, source: object) -> int:
        return WILDCARD if source is ANY else self._peer(source, "source")

    def _status(self, arrival: Arrival) -> Status:
        return status_of(arrival)

    def _send(
        self,
        wrap: Callable[[Any, int], Buffer],
        x: object,
        dest: object,
        tag: Any,
        async_op: bool,
        lane: Lane | None = None,
    ) -> Any:
        engine, way = self._live(), self._lane if lane is None else lane
        if dest is None:
            return Request(None, no_result) if async_op else None
        receiver, tag = self._peer(dest, "dest"), tag_of(tag)
        buffer = wrap(x, engine.settings.max_message_bytes)
        return self._run(lambda: engine.send(buffer, receiver, tag, way), no_result, async_op)

    def _receive(
        self,
        source: object,
        tag: Any,
        out: object,
        return_status: bool,
        async_op: bool,
        pickle: bool = False,
        lane: Lane | None = None,
    ) -> Any:
        engine, way = self._live(), self._lane if lane is None else lane
        if source is None:
            nothing = (None, None) if return_status else None
            return Request(None, no_result, value=nothing) if async_op else nothing
        sender, tag = self._source(source), tag_of(tag, wildcard=True)
        target = None if out is None else as_output(out, engine.settings.max_message_bytes)

        def finish(arrival: Arrival) -> Any:
            if pickle and arrival.array is not None:
                value = unpickled(arrival.array)
            else:
                value = deliver(arrival, None, out, target)
            return (value, self._status(arrival)) if return_status else value

        return self._run(
            lambda: engine.receive(target, sender, tag, way, pickle=pickle),
            finish,
            async_op,
            self._status,
        )
