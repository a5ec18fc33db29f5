"""A communicator's point-to-point calls."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from rankmesh.MPI.buffers.specs import region
from rankmesh.MPI.completion.activity import FROM_NOBODY, Activity, Start, found_in
from rankmesh.MPI.completion.requests import Prequest, Request, persistent, started
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from rankmesh.MPI.context import HasContext, receive_tag, send_tag
from rankmesh.MPI.entries import entry, handled
from rankmesh.MPI.messages import steps as steps
from rankmesh.MPI.messages.matched import Message
from rankmesh.MPI.objects.pickling import pickle
from rankmesh.MPI.status import Status

# The variants of the handlers, as in native/mpi/messages.cpp.
_IMMEDIATE, _REPLACES, _HOLDS, _PICKLES = 1, 8, 16, 32
_MODES = {steps.STANDARD: 0, steps.SYNCHRONOUS: 2, steps.BUFFERED: 4}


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

    @handled("send", _MODES[mode])
    def blocking(self: HasContext, buf: Any, dest: int, tag: int = 0) -> None:
        start(self, buf, dest, tag)(Activity()).finish()

    @handled("send", _MODES[mode] | _IMMEDIATE)
    def immediate(self: HasContext, buf: Any, dest: int, tag: int = 0) -> Request:
        return started(start(self, buf, dest, tag)(Activity()))

    def repeatable(self: Any, buf: Any, dest: int, tag: int = 0) -> Prequest:
        arguments = {"buf": buf, "dest": dest, "tag": tag}
        return persistent(start(self, buf, dest, tag), immediate, self, arguments)

    return blocking, immediate, repeatable


def _object_send_variants(mode: int, *sends: Callable[..., Any]) -> tuple[Any, Any]:
    """From the blocking and the immediate send of a buffer."""

    def on_objects(send: Callable[..., Any], variant: int) -> Any:
        @handled("send", _MODES[mode] | _PICKLES | variant)
        def send_object(self: HasContext, obj: Any, dest: int, tag: int = 0) -> Any:
            return send(self, None if dest == PROC_NULL else pickle.dumps(obj), dest, tag)

        return send_object

    return on_objects(sends[0], 0), on_objects(sends[1], _IMMEDIATE)


def _block(start: Start, status: Status | None) -> Any:
    return steps.receiving(start, lambda activity: activity.finish(status))


def _irecv_into(self: "Messages", buf: Any, source: int, tag: int) -> Request:
    return steps.receiving(self._receiver(buf, source, tag), started)


def _irecv_object(self: HasContext, buf: Any, source: int, tag: int) -> Request:
    return steps.receiving(steps.object_receiver(self._live(), buf, source, tag), started)


def _recv_object(self: HasContext, buf: Any, source: int, tag: int, status: Status | None) -> Any:
    return _block(steps.object_receiver(self._live(), buf, source, tag), status)


def _probe_matched(self: HasContext, _: None, source: int, tag: int, status: Status | None) -> Any:
    return Message.Probe(self, source, tag, status)


def exchange_pickle(
    self: HasContext,
    data: bytes | None,
    dest: int,
    sendtag: int,
    recvbuf: Any,
    source: int,
    recvtag: int,
    status: Status | None,
) -> Any:
    send = _sender(steps.STANDARD)(self, data, dest, sendtag)
    receive = steps.object_receiver(self._live(), recvbuf, source, recvtag)
    return _block(lambda activity: send(receive(activity)), status)


def _exchange_objects(
    self: HasContext,
    obj: Any,
    dest: int,
    sendtag: int,
    recvbuf: Any,
    source: int,
    tag: int,
    status: Any,
) -> Any:
    data = None if dest == PROC_NULL else pickle.dumps(obj)
    return exchange_pickle(self, data, dest, sendtag, recvbuf, source, tag, status)


_sendrecv = entry(_exchange_objects, "send_and_receive_whole")
_Irecv = entry(_irecv_into, "receive", _IMMEDIATE)
_irecv = entry(_irecv_object, "receive_whole", _IMMEDIATE)
_recv = entry(_recv_object, "receive_whole")
_mprobe = entry(_probe_matched, "receive_whole", _HOLDS)


class Messages(HasContext):
    Send, Isend, Send_init = _send_variants(steps.STANDARD)
    Bsend, Ibsend, Bsend_init = _send_variants(steps.BUFFERED)
    Ssend, Issend, Ssend_init = _send_variants(steps.SYNCHRONOUS)
    Rsend, Irsend, Rsend_init = Send, Isend, Send_init
    send, isend = _object_send_variants(steps.STANDARD, Send, Isend)
    bsend, ibsend = _object_send_variants(steps.BUFFERED, Bsend, Ibsend)
    ssend, issend = _object_send_variants(steps.SYNCHRONOUS, Ssend, Issend)

    @handled("receive")
    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        _block(self._receiver(buf, source, tag), status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return _Irecv[self, buf, source, tag]  # type: ignore[no-any-return]

    def Recv_init(self: Any, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        arguments = {"buf": buf, "source": source, "tag": tag}
        return persistent(self._receiver(buf, source, tag), _Irecv, self, arguments)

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

    @handled("send_and_receive")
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

    @handled("send_and_receive", _REPLACES)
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
        return _irecv[self, buf, source, tag]  # type: ignore[no-any-return]

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:
            warnings.warn("the 'buf' argument is deprecated", UserWarning, stacklevel=2)
        return _recv[self, buf, source, tag, status]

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
        return _sendrecv[self, sendobj, dest, sendtag, recvbuf, source, recvtag, status]

    @handled("probe")
    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, block=True)

    @handled("probe", _IMMEDIATE)
    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe(source, tag, status, block=False)

    def _probe(self, source: int, tag: int, status: Status | None, block: bool) -> bool:
        context = self._live()
        peer, wanted = context.source(source), receive_tag(tag)
        taken = context.put_back and peer is not None and steps.find_put_back(context, peer, wanted)
        seen = taken.status if taken else context.core.probe(peer, wanted, block=block)
        catch_up()
        if peer is not None and seen is None:
            return False
        if status is not None:
            status._fill(*found_in(seen) if seen else FROM_NOBODY)
        return True

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message:
        return _mprobe[self, None, source, tag, status]  # type: ignore[no-any-return]

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Message | None:
        is_there = Messages.Iprobe(self, source, tag)
        return Message.Iprobe(self, source, tag, status) if is_there else None

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe
