"""Starting one send or one receive, of a buffer or of an object."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rankmesh import errors
from rankmesh.buffers.buffer import describe_array
from rankmesh.buffers.dtypes import Array
from rankmesh.core.arguments import ANY, Wildcard
from rankmesh.core.request import Request
from rankmesh.deferred import np
from rankmesh.engines.contract import Subcontext
from rankmesh.MPI.buffers.exports import export
from rankmesh.MPI.buffers.regions import Region
from rankmesh.MPI.completion.activity import FROM_NOBODY, Activity, Start, TruncationError, found_in
from rankmesh.MPI.constants import ERR_TRUNCATE
from rankmesh.MPI.context import Context, receive_tag
from rankmesh.MPI.objects.pickling import pickle

T = TypeVar("T")
STANDARD, BUFFERED, SYNCHRONOUS = range(3)


def unpickled(data: Array | None) -> object:
    return pickle.loads(data.data.cast("B")) if data is not None and data.size else None


def send(
    activity: Activity, context: Context, x: Array, dest: int, tag: int, mode: int = STANDARD
) -> Activity:
    core = context.core
    if mode == SYNCHRONOUS:
        activity.requests.append(core._isend_in(Subcontext.SYNCHRONOUS, x, dest, tag))
    elif mode == BUFFERED:
        core.isend(x.copy(), dest, tag)  # It goes on without its request.
    else:
        activity.requests.append(core.isend(x, dest, tag))
    return activity


def nothing(activity: Activity) -> Activity:
    return activity


def receiving(start: Start, then: Callable[[Activity], T]) -> T:
    """The whole of a call that starts a receive, which must not outlive an interruption."""
    activity = Activity()
    try:
        return then(start(activity))
    except BaseException as error:
        activity.retract(error)
        raise


def find_put_back(context: Context, source: int | Wildcard, tag: int | Wildcard) -> Any:
    """The request of the first matching message that an interrupted call has taken in, if any."""
    for request, is_unclaimed in list(context.put_back.items()):
        with contextlib.suppress(errors.Error):
            request.wait()  # It has matched, and the rest of its message is on its way.
        if not (is_unclaimed and (status := request.status)):
            context.put_back.pop(request, None)
        elif source in (ANY, status.source) and tag in (ANY, status.tag):
            return request
    return None


def receive(
    context: Context,
    region: Region | None,
    source: int | Wildcard | None,
    tag: int | Wildcard,
    activity: Activity,
) -> Activity:
    """With no region, it takes a message of any length as a pickle."""
    if source is None:
        activity.found = FROM_NOBODY
        return activity
    activity.is_receive, requests, out = True, activity.requests, None
    if region is None:
        activity.decode, activity.put_back = unpickled, context.put_back
    if context.put_back and (request := find_put_back(context, source, tag)):
        if region is not None:
            write(request.wait(), region)
        activity.put_back = context.put_back
        requests.append(request)
        context.put_back[request] = False
        return activity
    if region is not None:
        activity.writes = True
        if (out := region.view) is None:
            out = np.empty(region.nbytes // region.dtype.itemsize, region.dtype)
            activity.finishers.append(partial(_unpack, requests, region))
    # After a plain call, a signal's handler could run before the request is stored.
    requests += map(partial(context.core.irecv, source, out=out), (tag,))
    return activity


def write(data: Array, region: Region) -> None:
    """A message that has been taken in whole."""
    dtypes = {data.dtype, region.dtype} - {np.dtype(np.uint8)}
    if data.size and (data.nbytes > region.nbytes or len(dtypes) > 1):
        room = describe_array(region.dtype, (region.nbytes // region.dtype.itemsize,))
        message = describe_array(data.dtype, data.shape)
        raise TruncationError(ERR_TRUNCATE, f"the message is {message}, and buf is {room}")
    region.write(data)


def _unpack(requests: list[Request[Array]], region: Region) -> None:
    status = requests[0].status
    assert status
    region.write(requests[0].wait().view(np.uint8)[: found_in(status)[2]])


def object_receiver(context: Context, buf: object, source: int, tag: int) -> Start:
    """As in mpi4py, `buf` is a size or a buffer, and a buffer gets the pickle."""
    peer = context.source(source)
    start = partial(receive, context, None, peer, receive_tag(tag))
    if buf is None or peer is None or isinstance(buf, int | np.integer):
        return start
    memory = export(buf, writable=True).memory

    def start_with_buffer(activity: Activity) -> Activity:
        activity.writes = True
        activity.finishers.append(partial(_copy_pickle, activity.requests, memory))
        return start(activity)

    return start_with_buffer


def _copy_pickle(requests: list[Request[Array]], memory: Array) -> None:
    if (data := requests[0].wait()).nbytes <= memory.nbytes:
        memory[: data.nbytes] = data.reshape(-1).view(np.uint8)
