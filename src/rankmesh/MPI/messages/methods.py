"""A communicator's point-to-point calls."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from rankmesh.comm import attempts
from rankmesh.core.arguments import ANY
from rankmesh.errors import MismatchError
from rankmesh.MPI.buffers.specs import region
from rankmesh.MPI.completion.activity import FROM_NOBODY, Activity, Start, TruncationError, found_in
from rankmesh.MPI.completion.requests import Prequest, Request, persistent, started
from rankmesh.MPI.completion.under_way import catch_up, under_way
from rankmesh.MPI.completion.variants import flat
from rankmesh.MPI.constants import ANY_SOURCE, ANY_TAG, ERR_TRUNCATE
from rankmesh.MPI.context import HasContext, receive_tag, send_tag
from rankmesh.MPI.messages import steps as steps
from rankmesh.MPI.messages.matched import Message
from rankmesh.MPI.status import Status


def _is_rank(peer: object) -> bool:
    """And not one of MPI's negative constants."""
    return type(peer) is int and peer >= 0


def _sender(mode: int) -> Callable[[HasContext, Any, int, int], Start]:
    def start(self: HasContext, buf: Any, dest: int, tag: int = 0) -> Start:
        context = self._live()
        peer, tag = context.dest(dest), send_tag(tag)
        if peer is None:
            return steps.nothing
        source = region(buf, writable=False)
        return lambda activity: steps.send(activity, context, source.read(), peer, tag, mode)

    return start


def _send_variants(mode: int) -> tuple[Any, Any, Any]:
    start = _sender(mode)

    def blocking(self: HasContext, buf: Any, dest: int, tag: int = 0) -> None:
        start(self, buf, dest, tag)(Activity()).finish()

    def immediate(self: HasContext, buf: Any, dest: int, tag: int = 0) -> Request:
        return started(start(self, buf, dest, tag)(Activity()))

    def repeatable(self: HasContext, buf: Any, dest: int, tag: int = 0) -> Prequest:
        self._live().has_persistent_requests = True
        return persistent(start(self, buf, dest, tag))

    return blocking, immediate, repeatable


def _object_sender(self: HasContext, obj: Any, dest: int, tag: int, mode: int) -> Start:
    context = self._live()
    peer, tag = context.dest(dest), send_tag(tag)
    if peer is None:
        return steps.nothing
    x = steps.pickled(obj)
    return lambda activity: steps.send(activity, context, x, peer, tag, mode)


def _object_send_variants(mode: int) -> tuple[Any, Any]:
    def immediate(self: HasContext, obj: Any, dest: int, tag: int = 0) -> Request:
        return started(_object_sender(self, obj, dest, tag, mode)(Activity()))

    def blocking(self: HasContext, obj: Any, dest: int, tag: int = 0) -> None:
        _object_sender(self, obj, dest, tag, mode)(Activity()).finish()

    return blocking, immediate


def _block(start: Start, status: Status | None) -> Any:
    return steps.receiving(start, lambda activity: activity.finish(status))


class Messages(HasContext):
    _send, Isend, Send_init = _send_variants(steps.STANDARD)
    Bsend, Ibsend, Bsend_init = _send_variants(steps.BUFFERED)
    Ssend, Issend, Ssend_init = _send_variants(steps.SYNCHRONOUS)
    Rsend, Irsend, Rsend_init = _send, Isend, Send_init
    send, isend = _object_send_variants(steps.STANDARD)
    bsend, ibsend = _object_send_variants(steps.BUFFERED)
    ssend, issend = _object_send_variants(steps.SYNCHRONOUS)

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        core, x = (self._object or self._live()).core, flat(buf) if _is_rank(dest) else None
        if x is None or attempts.send(core, x, dest, tag) is NotImplemented:
            self._send(buf, dest, tag)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        context = self._object or self._live()
        if (
            status is None
            and not context.put_back
            and (_is_rank(source) or source == ANY_SOURCE)
            and (out := flat(buf)) is not None
        ):
            peer, wanted = ANY if source == ANY_SOURCE else source, ANY if tag == ANY_TAG else tag
            try:
                if attempts.recv(context.core, peer, wanted, out=out) is out:
                    if under_way:
                        catch_up()
                    return
            except MismatchError as error:
                raise TruncationError(ERR_TRUNCATE, str(error)) from None
        _block(self._receiver(buf, source, tag), status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return steps.receiving(self._receiver(buf, source, tag), started)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        self._live().has_persistent_requests = True
        return persistent(self._receiver(buf, source, tag))

    def _receiver(self, buf: Any, source: int, tag: int) -> Start:
        context = self._object or self._live()
        peer, wanted = context.source(source), receive_tag(tag)
        target = None if peer is None else region(buf, writable=True)
        return partial(steps.receive, context, target, peer, wanted)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return steps.receiving(
            self._exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag), started
        )

    def _exchange(
        self, sendbuf: Any, dest: int, sendtag: int, recvbuf: Any, source: int, recvtag: int
    ) -> Start:
        send = _sender(steps.STANDARD)(self, sendbuf, dest, sendtag)
        receive = self._receiver(recvbuf, source, recvtag)
        return lambda activity: send(receive(activity))

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        _block(self._exchange(sendbuf, dest, sendtag, recvbuf, source, recvtag), status)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        return steps.receiving(self._replace(buf, dest, sendtag, source, recvtag), started)

    def _replace(self, buf: Any, dest: int, sendtag: int, source: int, recvtag: int) -> Start:
        receive = self._receiver(buf, source, recvtag)
        _sender(steps.BUFFERED)(self, buf, dest, sendtag)(Activity())
        return receive

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        _block(self._replace(buf, dest, sendtag, source, recvtag), status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """An object of any size arrives whole, even if it does not fit `buf`."""
        return steps.receiving(steps.object_receiver(self._live(), buf, source, tag), started)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:
            warnings.warn("the 'buf' argument is deprecated", UserWarning, stacklevel=2)
        return _block(steps.object_receiver(self._live(), buf, source, tag), status)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        send = _object_sender(self, sendobj, dest, sendtag, steps.STANDARD)
        receive = steps.object_receiver(self._live(), recvbuf, source, recvtag)
        return _block(lambda activity: send(receive(activity)), status)

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, block=True)

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, block=False)

    def _probe(self, source: int, tag: int, status: Status | None, block: bool) -> bool:
        context = self._live()
        peer, wanted = context.source(source), receive_tag(tag)
        taken = context.put_back and peer is not None and steps.find_put_back(context, peer, wanted)
        seen = taken.status if taken else context.core.probe(peer, wanted, block=block)
        if under_way:
            catch_up()
        if peer is not None and seen is None:
            return False
        if status is not None:
            status._fill(*found_in(seen) if seen else FROM_NOBODY)
        return True

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe
