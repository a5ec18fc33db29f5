"""Carrying out a route between this rank's arrays."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from rankmesh import _native
from rankmesh.array.planner import Piece, Route, part
from rankmesh.buffers.buffer import buffer_of
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.comm.communicator import Communicator
from rankmesh.core.request import Request, merge_requests, wait_all

# A cast, or an engine that needs contiguous memory, copies no more than this at a time.
SLAB_BYTES = 8 * 2**20
_SMALL_BYTES = 2**15

Step: TypeAlias = Callable[[], object]


def slabs_of(array: Array, itemsize: int) -> Iterator[Array]:
    """Views that cover it in C order. They depend on its shape alone."""
    if array.size * itemsize <= SLAB_BYTES or array.size == 1:
        yield array
    elif rows := SLAB_BYTES // (math.prod(array.shape[1:]) * itemsize):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in range(len(array)):
            yield from slabs_of(array[row, ...], itemsize)


def copying(target: Array, source: Array) -> Step:
    overlaps = np.may_share_memory(target, source)
    # On one axis, NumPy does not always read all before it writes.
    if overlaps and target.squeeze().strides != source.squeeze().strides:
        return lambda: np.copyto(target, source.copy(), "unsafe")
    is_large = target.nbytes == source.nbytes >= SLAB_BYTES and target.dtype == source.dtype
    if is_large and not overlaps:
        # Unlike NumPy, this bypasses the cache, and tiles a transposition.
        return partial(_native.stream, buffer_of(target), buffer_of(source))
    return partial(operator.setitem, target, ..., source)


def copying_in_place(target: Array, source: Array) -> list[Step]:
    """Between interleaved views of several axes, NumPy would make a temporary at each copy."""
    target, source = target.squeeze(), source.squeeze()
    if target.ndim < 2 or not np.may_share_memory(target, source):
        return [copying(target, source)]
    between = np.empty(source.shape, source.dtype)
    return [copying(between, source), copying(target, between)]


class Exchange:
    """It keeps its views, so running it again allocates no array."""

    def __init__(
        self,
        channel: Communicator,
        tag: int,
        route: Route,
        targets: Sequence[Array],
        sources: Sequence[Array],
        dtype: DType,
        *,
        is_paced: bool = False,
        may_overlap: bool = True,
    ) -> None:
        """There is an array for each of this rank's tiles. `is_paced` is the same on all ranks."""

        def view(arrays: Sequence[Array], piece: Piece) -> Array:
            return part(arrays[piece.tile], piece.where)

        def cut(arrays: Sequence[Array], pieces: list[Piece]) -> list[tuple[Array, int]]:
            size = dtype.itemsize
            return [(slab, p.peer) for p in pieces for slab in slabs_of(view(arrays, p), size)]

        self._channel, self._tag, self._dtype, self._is_paced = channel, tag, dtype, is_paced
        self._sends, self._receives = cut(sources, route.sends), cut(targets, route.receives)
        pairs = [(view(targets, to), view(sources, source)) for to, source in route.copies]
        self._overlaps = may_overlap and any(
            np.may_share_memory(target, source) for target in targets for source in sources
        )
        self._copies = [copying(*pair) for pair in pairs]
        if not may_overlap:
            self._copies = [step for pair in pairs for step in copying_in_place(*pair)]
        self._requests: list[Request[Any]] = []
        pieces = [array for array, _ in self._sends + self._receives]
        # These go without requests: peers hold them until asked, if they are allowed to.
        self._is_small = (
            not (is_paced or self._overlaps)
            and all(each.dtype == dtype and each.nbytes <= _SMALL_BYTES for each in pieces)
            and channel._engine.settings.unexpected_bytes >= SLAB_BYTES
        )

    def halves(self) -> tuple[list[Step], list[Step]]:
        """The steps that send and those that receive, between which other work may come."""
        copies = [] if self._overlaps else self._copies
        if not self._is_small:
            return [self._send_by_requests], [self._wait_for_requests, *copies]
        send, recv, tag = self._channel.send, self._channel.recv, self._tag
        receives: list[Step] = [partial(recv, peer, tag, out=x) for x, peer in self._receives]
        return [partial(send, x, peer, tag) for x, peer in self._sends], copies + receives

    def run(self) -> None:
        for step in chain(*self.halves()):
            step()

    def start(self, then: Step) -> Request[None]:
        """For arrays that neither overlap nor need a cast. `then` runs once all has arrived."""
        requests = self._start_receives()
        requests += [self._channel.isend(array, peer, self._tag) for array, peer in self._sends]
        for copy in self._copies:
            copy()
        return merge_requests(requests, "update_ghosts()", then)

    def _start_receives(self) -> list[Request[Any]]:
        return [self._channel.irecv(peer, self._tag, out=array) for array, peer in self._receives]

    def _send_by_requests(self) -> None:
        sends = self._sends
        if self._overlaps:  # All is read before anything is written, as in NumPy.
            sends = [(array.copy(), peer) for array, peer in sends]
            for copy in self._copies:
                copy()
        self._requests = self._start_receives()
        try:
            if self._is_paced:  # A rank would otherwise hold what comes ahead of its receives.
                self._channel.barrier()
            for array, peer in sends:
                self._channel.send(array.astype(self._dtype, copy=False), peer, self._tag)
        except BaseException:
            for request in self._requests:
                request.cancel()
            raise

    def _wait_for_requests(self) -> None:
        requests, self._requests = self._requests, []
        wait_all(requests)
