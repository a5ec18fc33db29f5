"""Matched probes. The probe receives the message, and its handle holds it until it is asked for."""

from __future__ import annotations

from typing import Any, Self, TypeVar

from rankmesh._native import unpickle_message
from rankmesh.buffers.dtypes import Array
from rankmesh.deferred import np
from rankmesh.MPI import constants as c
from rankmesh.MPI.buffers.specs import region
from rankmesh.MPI.completion.activity import FROM_NOBODY, Activity, Found
from rankmesh.MPI.completion.requests import Request, started
from rankmesh.MPI.completion.under_way import catch_up
from rankmesh.MPI.context import HasContext
from rankmesh.MPI.handles import Handle
from rankmesh.MPI.messages import steps as steps
from rankmesh.MPI.status import Status

__all__ = ["MESSAGE_NO_PROC", "MESSAGE_NULL", "Message"]

T = TypeVar("T")


class Held:
    __slots__ = ("__weakref__", "content", "found")

    def __init__(self, content: Array | bytes, found: Found) -> None:
        self.content, self.found = content, found

    @property
    def data(self) -> Array:
        content = self.content
        return np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content


_NO_MESSAGE = Held(b"", FROM_NOBODY)


class Message(Handle[Held]):
    _error_class = c.ERR_REQUEST

    @classmethod
    def Probe(
        cls,
        comm: HasContext,
        source: int = c.ANY_SOURCE,
        tag: int = c.ANY_TAG,
        status: Status | None = None,
    ) -> Self:
        start = steps.object_receiver(comm._live(), None, source, tag)
        return steps.receiving(start, lambda activity: cls._holding(activity, status))

    @classmethod
    def Iprobe(
        cls,
        comm: HasContext,
        source: int = c.ANY_SOURCE,
        tag: int = c.ANY_TAG,
        status: Status | None = None,
    ) -> Self | None:
        def if_there(activity: Activity) -> Self | None:
            if not activity.is_done():
                activity.cancel()
            catch_up()
            return None if activity.is_cancelled else cls._holding(activity, status)

        start = steps.object_receiver(comm._live(), None, source, tag)
        return steps.receiving(start, if_there)  # type: ignore[arg-type]

    probe, iprobe = Probe, Iprobe

    @classmethod
    def _holding(cls, activity: Activity, status: Status | None) -> Self:
        activity.decode = lambda data: data
        data = activity.finish(status)
        return cls._of(_NO_MESSAGE if data is None else Held(data, activity.describe()))

    def _activity(self) -> Activity:
        activity = Activity()
        held = self._live()
        activity.found, activity.decode = held.found, lambda _: steps.unpickled(held.data)
        return activity

    def _use_up(self, result: T) -> T:
        """Last of all, so that an interrupted call can be made again."""
        held, left = self._object, self._object if self is MESSAGE_NO_PROC else None
        try:
            self._object = left
            return result
        except BaseException:
            self._object = held
            raise

    def _write_to(self, buf: Any) -> Activity:
        data, activity = self._live().data, self._activity()
        if data.size:
            steps.write(data, region(buf, writable=True))
        activity.decode = None
        return activity

    def Irecv(self, buf: Any) -> Request:
        return self._use_up(started(self._write_to(buf)))

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self._use_up(self._write_to(buf).finish(status))

    def irecv(self) -> Request:
        return self._use_up(started(self._activity()))

    def recv(self, status: Status | None = None) -> Any:
        held = self._object or self._live()
        catch_up()
        if status is not None:
            status._fill(*held.found)
        return self._use_up(unpickle_message(held.content))


MESSAGE_NULL = Message._predefined("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._predefined("MESSAGE_NO_PROC", _NO_MESSAGE)
