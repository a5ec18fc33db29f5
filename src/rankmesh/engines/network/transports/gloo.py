"""A transport on Gloo, whose sends and receives can only be waited for, each by a thread."""

import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.distributed as distributed

from rankmesh import errors
from rankmesh._native import Kind, Op
from rankmesh.buffers.dtypes import Array, DType
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.network.frames import bytes_of
from rankmesh.engines.network.transports.base import (
    FRAME_BYTES,
    LAST_FRAME,
    BackendCall,
    Handle,
    Library,
    OnError,
    OnFrame,
    OnLoss,
    Start,
    Then,
    Transport,
    keep_for_good,
)

# Gloo's own time limit would close the connection. Ours is kept by whoever waits.
NEVER = datetime.timedelta(days=3650)
_SLICE = datetime.timedelta(milliseconds=100)
_FRAME_TAG = 0
_TAGS = 2**31 - 2
_FRAMES_PER_SWEEP = 64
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
    work: Any  # Or the error with which Gloo refused to start it.
    group: Any = None  # Of a collective, which can be waited for a little at a time.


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

    def bind(self, kind: Kind, op: Op, root: int, dtype: DType) -> Start:
        def start(x: Array, out: Array) -> Handle:
            if op is Op.none:
                x, out = bytes_of(x), bytes_of(out)
            return self.start(BackendCall(kind, op, root, x, out, (), (), True))

        return start

    def close(self) -> None:
        del self._group


class GlooTransport(Transport):
    name = "gloo"
    is_polled = False
    aborts_all = False
    has_fast_collectives = False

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
        self._listeners: list[ServiceThread] = []
        self._posted: list[Any] = []  # A send that is dropped before it has ended is lost.
        self._busy = 0
        self._calm = threading.Condition(self.lock)
        self._is_sweeping = self._is_closing = False

    def _make_group(self, name: str, rank: int, size: int) -> Any:
        # A store serves one blocking call at a time, so each group gets a connection of its own.
        store = distributed.PrefixStore(f"gloo/{name}", self._store.clone())
        if self._devices is None:
            return distributed.ProcessGroupGloo(store, rank, size, NEVER)
        options = distributed.ProcessGroupGloo._Options()
        options._devices, options._timeout, options._threads = self._devices, NEVER, 1
        return distributed.ProcessGroupGloo(store, rank, size, options)

    def listen(self, on_frame: OnFrame, on_loss: OnLoss, on_error: OnError) -> None:
        def hear(peer: int) -> None:
            frame = np.empty(FRAME_BYTES, np.uint8)
            tensors, view = [torch.from_numpy(frame)], frame.data
            while True:
                try:
                    self._group.recv(tensors, peer, _FRAME_TAG).wait()
                except RuntimeError:
                    with self.lock:
                        return on_loss(peer)
                if view[0] == LAST_FRAME[0]:
                    return
                with self.lock:
                    try:
                        on_frame(view)
                    except Exception as error:
                        on_error(error)

        for peer in self.peers:
            listener = ServiceThread(target=hear, args=(peer,), name="rankmesh-gloo", daemon=True)
            self._listeners.append(listener)
            listener.start()

    def post(self, peer: int, frame: bytes) -> None:
        if not self._is_closing:
            self._post(peer, frame)

    def _post(self, peer: int, frame: bytes) -> None:
        tensor = torch.frombuffer(bytearray(frame), dtype=torch.uint8)
        with contextlib.suppress(RuntimeError):  # The peer is lost, as its listener will say.
            self._posted.append(self._group.send([tensor], peer, _FRAME_TAG))
        if len(self._posted) >= _FRAMES_PER_SWEEP and not self._is_sweeping:
            self._sweep()

    def _sweep(self) -> None:
        works, self._posted, self._is_sweeping = self._posted, [], True

        def wait_for_all() -> None:
            while works:
                with contextlib.suppress(RuntimeError):
                    works.pop().wait()

        def end(_: object) -> None:
            self._is_sweeping = False

        self._in_helper(wait_for_all, end)

    def push(self, peer: int, message_id: int, part: Array) -> Handle:
        return self._start(self._group.send, peer, message_id, part)

    def pull(self, peer: int, message_id: int, part: Array) -> Handle:
        return self._start(self._group.recv, peer, message_id, part)

    def _start(self, method: Any, peer: int, message_id: int, part: Array) -> Handle:
        try:
            return _Work(method([_tensor(part)], peer, 1 + message_id % _TAGS))
        except RuntimeError as error:
            return _Work(error)

    def follow(self, handle: Handle, then: Then) -> None:
        self._in_helper(lambda: self._wait(handle), then)

    def _wait(self, handle: _Work) -> None:
        work = handle.work
        if isinstance(work, Exception):
            raise work
        while handle.group and not work.is_completed():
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

    def ends_soon(self, handle: Handle) -> bool:
        try:
            return bool(handle.work.wait(_SLICE))
        except RuntimeError:  # If it has failed, following it will say so.
            return False
        except BaseException:
            keep_for_good(handle)
            raise

    def poll(self) -> bool:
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

    def close(self) -> None:
        with self.lock:
            self._is_closing = True
            for peer in self.peers:
                self._post(peer, LAST_FRAME)
            self._sweep()
            self._calm.wait_for(lambda: not self._busy)
        for listener in self._listeners:
            listener.join()

    def abort(self, code: int) -> NoReturn:
        os._exit(code)

    def desert(self, code: int) -> None:
        self._is_closing = True
        keep_for_good(self)
