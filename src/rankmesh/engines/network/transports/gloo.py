"""A transport on Gloo, whose sends and receives can only be waited for, each by a thread."""

import contextlib
import datetime
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as distributed

from rankmesh import errors
from rankmesh._native import Kind, Link, Op, Process
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.network.transports.base import (
    BackendCall,
    Handle,
    Library,
    OnLoss,
    Then,
    Transport,
    keep_for_good,
)

# Gloo's own time limit would close the connection. Ours is kept by whoever waits.
NEVER = datetime.timedelta(days=3650)
_SLICE = datetime.timedelta(milliseconds=100)
_FRAME_TAG = 0
_PACKETS_PER_SWEEP = 16
# Gloo sends only to a receive that it has heard of, so one more is posted ahead.
_RECEIVES_POSTED = 2
_TIME_TO_HEAR_OF_LOSS = 1.0
_OPS = {
    Op.sum: distributed.ReduceOp.SUM,
    Op.prod: distributed.ReduceOp.PRODUCT,
    Op.min: distributed.ReduceOp.MIN,
    Op.max: distributed.ReduceOp.MAX,
    Op.and_: distributed.ReduceOp.BAND,
    Op.or_: distributed.ReduceOp.BOR,
    Op.xor: distributed.ReduceOp.BXOR,
}
_INTEGERS = ("int8", "uint8", "int32", "int64")


class _Work(NamedTuple):
    work: Any
    group: Any  # Which must outlive it.


def _tensor(array: Array) -> Any:
    if not array.flags.writeable:  # Torch would warn, although Gloo only reads it.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


class GlooLibrary(Library):
    def __init__(self, group: Any) -> None:
        self._group = group

    def start(self, backend_call: BackendCall) -> Handle:
        kind, op, root, x, out, sent, received, _ = backend_call
        assert out is not None
        group, target = self._group, _tensor(out)
        if kind is Kind.broadcast:
            options = distributed.BroadcastOptions()
            options.rootRank = root
            return _Work(group.broadcast([target], options), group)
        assert x is not None
        if kind is Kind.all_to_all:
            options = distributed.AllToAllOptions()
            return _Work(group.alltoall_base(target, _tensor(x), received, sent, options), group)
        if kind is Kind.all_gather:
            return _Work(group._allgather_base(target, _tensor(x)), group)
        if x is not out:
            out[...] = x
        options = distributed.AllreduceOptions()
        options.reduceOp = _OPS[op]
        return _Work(group.allreduce([target], options), group)

    def close(self) -> None:
        del self._group


class GlooTransport(Transport):
    name = "gloo"
    aborts_all = False

    def __init__(self, store: Any, rank: int, size: int, is_one_host: bool) -> None:
        super().__init__(rank, size)
        self._store = store
        self._devices = None
        if is_one_host and not os.environ.get("GLOO_SOCKET_IFNAME"):
            self._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        try:
            self._group = self._make_group("transport", rank, size)
        except RuntimeError as error:
            raise errors.Error(
                f"Gloo cannot connect rank {rank} to the others: {error}\nIf this host's name does "
                "not lead to an address that they can reach, set GLOO_SOCKET_IFNAME"
            ) from None
        self._devices = self._group.options._devices
        self._threads: list[ServiceThread] = []
        # By peer. A send that is dropped before it has ended is lost.
        self._posted: list[list[Any]] = [[] for _ in range(size)]
        self._sweeping: set[int] = set()
        self.link = Link.on_torch(rank, size, torch.from_numpy, self._group.send, self._posted)
        self._busy = 0
        self._calm = threading.Condition(self.lock)
        self._is_closing = False

    def _make_group(self, name: str, rank: int, size: int) -> Any:
        # A store serves one blocking call at a time, so each group gets a connection of its own.
        store = distributed.PrefixStore(f"gloo/{name}", self._store.clone())
        if self._devices is None:
            return distributed.ProcessGroupGloo(store, rank, size, NEVER)
        options = distributed.ProcessGroupGloo._Options()
        options._devices, options._timeout, options._threads = self._devices, NEVER, 1
        return distributed.ProcessGroupGloo(store, rank, size, options)

    def listen(self, process: Process, on_loss: OnLoss) -> None:
        def hear(peer: int) -> None:
            try:
                self._hear(process, peer)
            except RuntimeError:
                on_loss(peer)
                self.link.wake()

        for peer in self.peers:
            self._start_thread(hear, peer)
        self._start_thread(self.link.send_until_closed)

    def _start_thread(self, target: Callable[..., None], *args: object) -> None:
        self._threads.append(
            ServiceThread(target=target, args=args, name="rankmesh-gloo", daemon=True)
        )
        self._threads[-1].start()

    def _hear(self, process: Process, peer: int) -> None:
        def post(tensor: Any) -> tuple[Any, Any]:
            return tensor, self._group.recv([tensor], peer, _FRAME_TAG)

        room = Link.MOST_PACKET_BYTES
        posted = deque(
            post(torch.empty(room, dtype=torch.uint8, device="cpu"))
            for _ in range(_RECEIVES_POSTED)
        )
        while posted:
            tensor, work = posted.popleft()
            work.wait()
            if not self.link.put(process, tensor.data_ptr()):
                posted.append(post(tensor))

    def _sweep(self, peer: int) -> None:
        posted = self._posted[peer]
        works = posted[:]
        del posted[: len(works)]

        def wait_for_all() -> None:
            while works:
                with contextlib.suppress(RuntimeError):
                    works.pop().wait()

        self._sweeping.add(peer)
        self._in_helper(wait_for_all, lambda _: self._sweeping.discard(peer))

    def follow(self, handle: Handle, then: Then) -> None:
        self._in_helper(lambda: self._wait(handle), then)

    def _wait(self, handle: _Work) -> None:
        work = handle.work
        while not work.is_completed():
            if self._is_closing:  # Some member never came, and Gloo cannot take it back.
                return keep_for_good(handle)
            with contextlib.suppress(RuntimeError):
                work.wait(_SLICE)
        work.wait()

    def _in_helper(self, wait: Callable[[], None], then: Then) -> None:
        def job() -> None:
            failure = None
            try:
                wait()
            except RuntimeError as error:
                failure = error
                time.sleep(0 if self._is_closing else _TIME_TO_HEAR_OF_LOSS)  # That says more.
            with self.lock:
                if not self._is_closing:
                    then(failure)
                self._busy -= 1
                if self._is_closing:
                    self._calm.notify()

        self._busy += 1
        self.helpers.run(job)

    def poll(self) -> bool:
        for peer, posted in enumerate(self._posted):
            if len(posted) >= _PACKETS_PER_SWEEP and peer not in self._sweeping:
                self._sweep(peer)
        return False

    def performs(self, kind: Kind, op: Op, dtype: DType, is_even: bool) -> bool:
        # Its other collectives copy, overwrite their input, or send more than they need to.
        if kind is not Kind.all_reduce:
            return kind in (Kind.broadcast, Kind.all_to_all) or (
                kind is Kind.all_gather and is_even
            )
        is_float = dtype.name in ("float32", "float64")
        return dtype.name in _INTEGERS or (is_float and op in (Op.sum, Op.prod))

    def make_library(self, members: Sequence[int], identity: bytes) -> Library | None:
        return GlooLibrary(self._make_group(identity.hex(), members.index(self.rank), len(members)))

    def close(self, process: Process) -> None:
        *listeners, sender = self._threads
        self.link.finish(_RECEIVES_POSTED)
        while self.link.is_busy:
            time.sleep(0.001)
        self.link.close()
        sender.join()
        with self.lock:
            self._is_closing = True
            for peer in self.peers:
                self._sweep(peer)
            self._calm.wait_for(lambda: not self._busy)
        for listener in listeners:
            listener.join()

    def abort(self, code: int) -> NoReturn:
        os._exit(code)

    def desert(self, code: int) -> None:
        self._is_closing = True
        keep_for_good(self)
        self.link.close()
