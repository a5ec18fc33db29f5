"""Matched probes. The probe receives the message, and its handle holds it until it is asked for."""

from __future__ import annotations

from typing import Any, Self

from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array
from rankmesh.deferred import np

from . import constants as c
from . import message_steps as steps
from .comm_context import HasContext, receive_tag
from .handles import Handle
from .request_activity import FROM_NOBODY, Activity, Found, Misfit
from .requests import Request, started
from .specs import region
from .status import Status

__all__ = ["MESSAGE_NO_PROC", "MESSAGE_NULL", "Message"]


class _Held:
    def __init__(self, data: Array | None, found: Found) -> None:
        self._data, self.found = data, found

    @property
    def data(self) -> Array:
        return np.empty(0, np.uint8) if self._data is None else self._data


_NO_MESSAGE = _Held(None, FROM_NOBODY)


class Message(Handle[_Held]):
    _error_class = c.ERR_REQUEST

    @classmethod
    def Probe(
        cls,
        comm: HasContext,
        source: int = c.ANY_SOURCE,
        tag: int = c.ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        return cls._holding(_start(comm, source, tag), status)

    @classmethod
    def Iprobe(
        cls,
        comm: HasContext,
        source: int = c.ANY_SOURCE,
        tag: int = c.ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        activity = _start(comm, source, tag)
        if not activity.is_done():
            activity.cancel()
        return None if activity.is_cancelled else cls._holding(activity, status)

    probe, iprobe = Probe, Iprobe

    @classmethod
    def _holding(cls, activity: Activity, status: Status | None) -> Self:
        data = activity.block(status)
        return cls._of(_NO_MESSAGE if data is None else _Held(data, activity.describe()))

    def _hand_over(self) -> Activity:
        activity = Activity()
        activity.found = self._live().found
        self._make_null()
        return activity

    def Irecv(self, buf: Any) -> Request:
        data = self._live().data
        if data.size:
            target = region(buf, writable=True)
            dtypes = {data.dtype, target.dtype} - {np.dtype(np.uint8)}
            if data.nbytes > target.nbytes or len(dtypes) > 1:
                room = describe_array(target.dtype, (target.nbytes // target.dtype.itemsize,))
                message = describe_array(data.dtype, data.shape)
                raise Misfit(c.ERR_TRUNCATE, f"the message is {message}, and buf is {room}")
            target.write(data)
        return started(self._hand_over())

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self.Irecv(buf).Wait(status)

    def irecv(self) -> Request:
        data, activity = self._live().data, self._hand_over()
        activity.decode = lambda _: steps.unpickled(data)
        return started(activity)

    def recv(self, status: Status | None = None) -> Any:
        return self.irecv().wait(status)


def _start(comm: HasContext, source: int, tag: int) -> Activity:
    context = comm._live()
    activity = steps.receive(context, None, context.source(source), receive_tag(tag))
    activity.decode = lambda data: data
    return activity


MESSAGE_NULL = Message._predefined("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._predefined("MESSAGE_NO_PROC", _NO_MESSAGE)
