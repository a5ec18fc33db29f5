"""Large collectives, window by window, so that the network is busy while hosts fold and spread.

As many ranks of each host use the network as the smallest host has. Window `w` belongs to the one
in place `w % lanes`, its *owner*, which deals with the owners on the other hosts.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rankmesh import _native
from rankmesh._native import Dtype, Kind, Op
from rankmesh.buffers.buffer import Buffer, buffer_of, is_same_view
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps, Together
from rankmesh.engines.contract import Engine, Subcontext, Transfer
from rankmesh.engines.network.collectives.hosts import Hosts
from rankmesh.geometry import partition
from rankmesh.settings import KIB, MIB

# Smaller windows overlap more, but each costs Python's time and makes a host's ranks meet.
_LEAST_WINDOW, _MOST_WINDOW, _WINDOWS_WANTED = 512 * KIB, 2 * MIB, 8
_LEAST_SLICE = 64 * KIB
_MOST_LANES = 4
_PARTS, _RESULTS = Subcontext.COLLECTIVE, Subcontext.LOOSE_COLLECTIVE  # Each keeps its own order.


class Pipeline:
    """One rank's part in one collective."""

    def __init__(self, engine: Engine, hosts: Hosts, sequence: int) -> None:
        self._engine, self._hosts, self._sequence = engine, hosts, sequence
        self._lanes = min(*map(len, hosts.ranks), _MOST_LANES)
        self._place = hosts.inner.rank
        self._other_hosts = [host for host in range(len(hosts.ranks)) if host != hosts.own]
        self._sends: list[Transfer[Any]] = []

    def _windows(self, flat: Array, least_bytes: int = 0) -> list[slice]:
        tuned = max(min(flat.nbytes // _WINDOWS_WANTED, _MOST_WINDOW), _LEAST_WINDOW, least_bytes)
        step = max((self._engine.settings.chunk_bytes or tuned) // flat.itemsize, 1)
        return [slice(start, start + step) for start in range(0, flat.size, step)]

    def _send(self, array: Array, dest: int, subcontext: Subcontext = _PARTS) -> Transfer[Any]:
        return self._engine.send(buffer_of(array), dest, self._sequence, subcontext)

    def _receive(self, array: Array, source: int, subcontext: Subcontext = _PARTS) -> Transfer[Any]:
        return self._engine.receive(buffer_of(array), source, self._sequence, subcontext)

    def _wait(self, transfers: Iterable[Transfer[Any]]) -> Steps[None]:
        if listed := list(transfers):
            yield Together(self._engine, listed)

    def _spread(self, array: Array, place: int) -> Steps[None]:
        buffer = buffer_of(array)
        x = buffer if place == self._place else None
        return self._hosts.within(Call(Kind.broadcast, x=x, out=buffer, root=place))

    def broadcast(self, x: Buffer | None, out: Buffer, root: int) -> Steps[None]:
        hosts = self._hosts
        source, root_place = hosts.locate(root)
        if x and not is_same_view(x.array, out.array):
            x = x.apart_from(out)
        whole = x.array if x else out.array
        if not whole.flags.c_contiguous:
            whole = np.array(whole, order="C") if x else np.empty_like(whole, order="C")
        flat = whole.reshape(-1)
        windows = self._windows(flat)
        parent, children = _tree(len(hosts.ranks), source, hosts.own, len(windows))

        def forward(index: int) -> None:
            for child in children:
                dest = hosts.ranks[child][index % self._lanes]
                self._sends.append(self._send(flat[windows[index]], dest))

        if hosts.own == source:
            for index in range(len(windows)) if x else ():
                forward(index)
            yield from hosts.within(Call(Kind.broadcast, x=x, out=out, root=root_place))
        else:
            sender = root if parent == source else hosts.ranks[parent][self._place % self._lanes]
            own = range(self._place, len(windows), self._lanes) if self._place < self._lanes else ()
            arriving = {index: self._receive(flat[windows[index]], sender) for index in own}
            for index, window in enumerate(windows):
                if index in arriving:
                    yield arriving.pop(index)
                    forward(index)
                yield from self._spread(flat[window], index % self._lanes)
            if whole is not out.array:
                out.array[...] = whole
        yield from self._wait(self._sends)

    def all_gather(self, x: Buffer, places: list[Array]) -> Steps[None]:
        """Each rank sends its array straight to one rank of every other host."""
        hosts, rank = self._hosts, self._engine.rank
        here = hosts.ranks[hosts.own]
        is_in_place = is_same_view(x.array, places[rank])
        if not is_in_place and any(np.may_share_memory(x.array, place) for place in places):
            x = x.over(x.array.copy())
        taken_by = {
            sender: place % len(here)
            for host in (hosts.own, *self._other_hosts)
            for place, sender in enumerate(hosts.ranks[host])
        }
        for host in self._other_hosts:
            dest = hosts.ranks[host][self._place % len(hosts.ranks[host])]
            self._sends.append(self._send(x.array, dest))
        arriving = {
            sender: self._receive(places[sender], sender)
            for sender, place in taken_by.items()
            if place == self._place and sender not in here
        }
        if not is_in_place:
            places[rank][...] = x.array
        for sender, place in taken_by.items():
            if sender in arriving:
                yield arriving.pop(sender)
            yield from self._spread(places[sender], place)
        yield from self._wait(self._sends)

    def all_reduce(self, x: Buffer, out: Buffer, op: Op) -> Steps[None]:
        if not is_same_view(x.array, out.array):
            x = x.apart_from(out)
        whole = out.array if out.array.flags.c_contiguous else np.empty_like(x.array, order="C")
        source, target = x.array.reshape(-1), whole.reshape(-1)
        is_rounded = x.code in (Dtype.float16, Dtype.bfloat16) and op not in (Op.min, Op.max)
        windows = self._windows(target, len(self._hosts.ranks) * _LEAST_SLICE)
        stages = (
            self._reduce_window(source[window], target[window], op, is_rounded, index % self._lanes)
            for index, window in enumerate(windows)
        )
        yield from _overlap(stages, lag=self._lanes + 1)
        if whole is not out.array:
            out.array[...] = whole

    def _reduce_window(
        self, x: Array, out: Array, op: Op, is_rounded: bool, owner: int
    ) -> Iterator[Steps[None]]:
        """Its stages. Each host folds its arrays, then a slice of the hosts', and spreads all.

        Sums of 16-bit floats are carried in float32 only from their first addition to their last.
        """
        hosts, is_owner = self._hosts, owner == self._place
        count, own = len(hosts.ranks), hosts.own
        folding = Op.sum if op is Op.mean else op
        carry = np.dtype(np.float32) if is_rounded else x.dtype
        dtypes = [carry if len(ranks) > 1 else x.dtype for ranks in hosts.ranks]
        # Two hosts that swap whole windows send no more than by halves, and wait only once.
        folds_all = count == 2 and not is_rounded
        spans = [range(x.size)] * count if folds_all else partition(x.size, count)
        slices = [slice(span.start, span.stop) for span in spans]
        owners = {host: hosts.ranks[host][owner] for host in self._other_hosts if is_owner}
        parts = {host: np.empty(len(spans[own]), dtypes[host]) for host in owners}
        pending: list[Transfer[Any]] = []

        def fold_within() -> Steps[None]:
            pending.extend(self._receive(parts[host], rank) for host, rank in owners.items())
            partial = None
            if is_owner:
                partial = out if out.dtype == dtypes[own] else np.empty(x.size, carry)
            carried = buffer_of(x.astype(dtypes[own], copy=False))
            total = None if partial is None else buffer_of(partial)
            yield from hosts.within(Call(Kind.reduce, x=carried, out=total, op=folding, root=owner))
            if partial is not None:
                parts[own] = partial[slices[own]]
                pending.extend(self._send(partial[slices[h]], rank) for h, rank in owners.items())

        def fold_across() -> Steps[None]:
            if not is_owner:
                return
            yield from self._wait(pending)
            pending.clear()
            mine = out[slices[own]]
            total = np.empty(mine.size, carry) if is_rounded else mine
            terms = [parts.pop(host).astype(carry, copy=False) for host in range(count)]
            _native.fold(total, terms, folding)
            with np.errstate(all="ignore"):
                if op is Op.mean:
                    np.divide(total, carry.type(self._engine.size), out=total)
                if total is not mine:
                    mine[...] = total
            for host, rank in () if folds_all else owners.items():
                pending.append(self._send(mine, rank, _RESULTS))
                pending.append(self._receive(out[slices[host]], rank, _RESULTS))

        def spread() -> Steps[None]:
            yield from self._wait(pending)
            yield from self._spread(out, owner)

        return iter((fold_within(), fold_across(), spread()))


def _overlap(windows: Iterable[Iterator[Steps[None]]], lag: int) -> Steps[None]:
    """Runs each window's next stage `lag` windows after its last, in one order on all ranks."""
    queues: tuple[deque[Iterator[Steps[None]]], ...] = deque(), deque()

    def advance(most_waiting: int) -> Steps[None]:
        for index, queue in enumerate(queues):
            while len(queue) > most_waiting:
                stages = queue.popleft()
                yield from next(stages)
                if index + 1 < len(queues):
                    queues[index + 1].append(stages)

    for stages in windows:
        yield from next(stages)
        queues[0].append(stages)
        yield from advance(lag)
    yield from advance(0)


def _tree(count: int, root: int, own: int, windows: int) -> tuple[int, list[int]]:
    """A host's parent and children: in a chain if there are windows enough to fill it."""
    place, fan = (own - root) % count, 1 if windows >= 2 * count else 2
    children = [child for child in range(fan * place + 1, fan * place + fan + 1) if child < count]
    return ((place - 1) // fan + root) % count, [(child + root) % count for child in children]
