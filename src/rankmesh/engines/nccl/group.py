"""NCCL's communicators, from their making to their end."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as distributed

from rankmesh.buffers import cuda
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.network.transports.gloo import NEVER
from rankmesh.settings import GRACE_SECONDS

_TIME_TO_FINISH = 1.0  # For the kernels of a broken communicator, which may need nothing more.
# A kernel that is aborted lets its peers' kernels end with wrong data, so their alarms come first.
_TIME_FOR_ALARMS = 1.0
NAP = 0.002


class Gpus:
    """What the communicators of one world share."""

    def __init__(self, store: Any, device: Any, identities: Sequence[str]) -> None:
        """`identities` has that of each rank's GPU."""
        self.store = store
        self.device = device
        # Torch has only 32 streams to hand out, and NCCL's collectives run one at a time anyway.
        self.nccl_stream = cuda.make_stream(device)
        self.staging_stream = cuda.make_stream(device)
        self.groups: set[Group] = set()  # Those that NCCL holds memory for.
        self._identities = identities

    def are_distinct(self, members: Sequence[int]) -> bool:
        return len({self._identities[member] for member in members}) == len(members)

    def close(self) -> None:
        """Before the process exits, which a thread still inside torch would turn into a crash."""
        deadline = time.monotonic() + GRACE_SECONDS
        for ender in [group.close() for group in list(self.groups)]:
            if ender:
                ender.join(max(deadline - time.monotonic(), 0))


class Group:
    """One communicator's use of the GPU. One thread at a time is `in_use`."""

    def __init__(self, gpus: Gpus, identity: bytes, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.device = gpus.device
        self._gpus = gpus
        self._name = f"nccl/{identity.hex()}"
        self._nccl: Any = None
        self._alarm: cuda.Alarm | None = None
        self._is_in_use = self._waits = self._is_closed = False
        self._has_drained: Callable[[], bool] = lambda: True
        self._ender: ServiceThread | None = None
        self._lock = threading.Lock()

    @property
    def is_connected(self) -> bool:
        return self._nccl is not None

    def is_idle(self) -> bool:
        """Whether the GPU has finished all that it was given."""
        try:
            return not self._is_in_use and self._has_drained()
        except RuntimeError:  # CUDA has failed, and runs nothing more.
            return True

    @contextlib.contextmanager
    def in_use(self, waits: bool) -> Iterator[None]:
        """On NCCL's stream. With `waits`, `run` returns only once the GPU has finished."""
        # What is made here must not depend on the mode of the thread that happens to make it.
        with cuda.using(self._gpus.nccl_stream), torch.inference_mode(False):
            try:
                self._is_in_use, self._waits = True, waits
                yield
            finally:
                try:
                    self._has_drained = partial(cuda.has_passed, cuda.mark(self.device))
                finally:
                    self._is_in_use = False

    def run(self, method: str, *arguments: Any) -> None:
        """Puts a collective on the stream. The first one makes NCCL's group, and so blocks."""
        if self._nccl is None and not self._is_closed:
            self._alarm = cuda.Alarm(self.device)
            # A store serves one blocking call at a time, so each group gets its own connection.
            store = distributed.PrefixStore(self._name, self._gpus.store.clone())
            self._nccl = cuda.connect_nccl(store, self.rank, self.size, self.device, NEVER)
            self._gpus.groups.add(self)
        if self._waits:
            cuda.drain(self.device)  # What is read after the call has failed must not be sent.
        if self._is_closed:
            self.close()
            raise RuntimeError("the communicator is broken")
        work = getattr(self._nccl, method)(*arguments)
        work.wait()  # Only has the stream wait.
        if self._waits:
            cuda.drain(self.device)
            work.wait(NEVER)  # With a time limit, it looks for NCCL's errors.

    def guard(self) -> None:
        """Keeps the stream from going on with what an aborted kernel has left."""
        assert self._alarm
        self._alarm.check()

    def close(self) -> ServiceThread | None:
        """Stops a kernel that waits for a peer. Gives the thread that does so."""
        with self._lock:
            self._is_closed = True
            if self._nccl is not None and self._ender is None:
                self._ender = ServiceThread(target=self._end, name="rankmesh-nccl", daemon=True)
                self._ender.start()
            return self._ender

    def _end(self) -> None:
        deadline = time.monotonic() + _TIME_TO_FINISH
        while not (is_idle := self.is_idle()) and time.monotonic() < deadline:
            time.sleep(NAP)
        if self._alarm and not is_idle:
            self._alarm.sound()
            time.sleep(_TIME_FOR_ALARMS)
        # Unlike `shutdown`, it needs nothing of the peers, which have let go or never will.
        with contextlib.suppress(RuntimeError):
            self._nccl.abort()
        self._gpus.groups.discard(self)
