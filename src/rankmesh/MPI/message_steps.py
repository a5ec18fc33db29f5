"""Starting one send or one receive, of a buffer or of an object."""

from __future__ import annotations

from rankmesh.buffers.dtypes import Array
from rankmesh.comm.arguments import Wildcard
from rankmesh.deferred import np
from rankmesh.engines.contract import Lane

from .comm_context import Context
from .pickling import pickle
from .regions import Region
from .request_activity import FROM_NOBODY, Activity, found_in

STANDARD, BUFFERED, SYNCHRONOUS = range(3)


def pickled(obj: object) -> Array:
    return np.frombuffer(pickle.dumps(obj), np.uint8)


def unpickled(data: Array | None) -> object:
    return pickle.loads(data.data.cast("B")) if data is not None and data.size else None


def send(context: Context, x: Array, dest: int | None, tag: int, mode: int = STANDARD) -> Activity:
    core = context.core
    if mode == SYNCHRONOUS:
        return Activity([core._isend_in(Lane.SYNCHRONOUS, x, dest, tag)])
    if mode == BUFFERED:
        core.isend(x.copy(), dest, tag)  # It goes on without its request.
        return Activity()
    return Activity([core.isend(x, dest, tag)])


def receive(
    context: Context, region: Region | None, source: int | Wildcard | None, tag: int | Wildcard
) -> Activity:
    """With no region, it takes a message of any length as a pickle."""
    activity = Activity()
    if source is None:
        activity.found = FROM_NOBODY
        return activity
    out = None
    if region is None:
        activity.decode = unpickled
    elif (out := region.view) is None:
        out = scratch = np.empty(region.nbytes // region.dtype.itemsize, region.dtype)
        activity.finishers.append(lambda: region.write(scratch.view(np.uint8)[: arrived()]))
    request = context.core.irecv(source, tag, out=out)

    def arrived() -> int:
        assert request.status
        return found_in(request.status)[2]

    activity.requests, activity.is_receive = [request], True
    return activity


def both(receiving: Activity, sending: Activity) -> Activity:
    receiving.requests += sending.requests
    return receiving
