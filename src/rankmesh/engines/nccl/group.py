"""NCCL's communicators, from their making to their end."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as distributed

from rankmesh.buffers import cuda
from rankmesh.diagnostics.threads import ServiceThread
from rankmesh.engines.network.transports.gloo import NEVER
from rankmesh.settings import GRACE_SECONDS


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
    """One communicator's use of the GPU. Apart from `close`, one thread uses it at a time."""

    def __init__(self, gpus: Gpus, identity: bytes, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.device = gpus.device
        self._gpus = gpus
        self._name = f"nccl/{identity.hex()}"
        self._nccl: Any = None
        self._is_closed = False
        self._ender: ServiceThread | None = None
        self._lock = threading.Lock()

    def run(self, method: str, *arguments: Any) -> None:
        """Returns once the collective has ended on the GPU. The first one makes NCCL's group."""
        if self._nccl is None and not self._is_closed:
            # A store serves one blocking call at a time, so each group gets its own connection.
            store = distributed.PrefixStore(self._name, self._gpus.store.clone())
            self._nccl = cuda.connect_nccl(store, self.rank, self.size, self.device, NEVER)
            self._gpus.groups.add(self)
        cuda.drain(self.device)  # What is read after the call has failed must not be sent.
        if self._is_closed:
            self.close()
            raise RuntimeError("the communicator is broken")
        work = getattr(self._nccl, method)(*arguments)
        work.wait()  # Only has the stream wait.
        cuda.drain(self.device)
        work.wait(NEVER)  # With a time limit, it looks for NCCL's errors.

    def close(self) -> ServiceThread | None:
        """Stops a kernel that waits for a peer. Gives the thread that does so."""
        with self._lock:
            self._is_closed = True
            if self._nccl is not None and self._ender is None:
                self._ender = ServiceThread(target=self._end, name="rankmesh-nccl", daemon=True)
                self._ender.start()
            return self._ender

    def _end(self) -> None:
        # Unlike `shutdown`, it needs nothing of the peers, which have let go or never will.
        with contextlib.suppress(RuntimeError):
            self._nccl.abort()
        self._gpus.groups.discard(self)
