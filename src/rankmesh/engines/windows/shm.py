"""A window of ranks that share a host, on native/windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from rankmesh import _native
from rankmesh._native import WindowLayout, WindowWait
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics import failures
from rankmesh.engines.contract import Transfer
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.engines.waiting import complete
from rankmesh.engines.windows.contract import EngineWindow, Lock, Runs
from rankmesh.engines.windows.waiting import WindowTransfer


class ShmWindowEngine(ShmEngine):
    def wait(self, leaves: Sequence[Transfer[Any]], seconds: float, eager: bool) -> None:
        if leaves and isinstance(leaves[0], _NativeWait):
            leaves[0].native.wait(seconds, eager)
        else:
            super().wait(leaves, seconds, eager)


class _NativeWait(WindowTransfer):
    engine: ShmWindowEngine

    def __init__(self, engine: ShmWindowEngine, call: str, native: WindowWait) -> None:
        super().__init__(engine, call, None if native.is_for_news else native.target)
        self.native = native
        # The target's agent answers even while its program is blocked.
        self.moves_unseen = not (native.is_for_lock or native.is_for_update or native.is_for_news)

    def awaited(self) -> list[int]:
        return [self.engine.members[rank] for rank in self.native.awaited()]

    def _is_ready(self) -> bool:
        return self.native.is_ready

    def _find_failure(self) -> BaseException | None:
        native, job = self.native, self.engine.job
        if native.is_released:
            return ValueError(f"window {self.engine.label!r} has been freed")
        broken, rank = native.broken, native.find_lost()
        if not broken and rank < 0:
            return None
        # The first rank to hear of a deadlock may end before the rest have.
        if deadlock := job.watch.verdict_since():
            return deadlock
        if broken > 0:
            return failures.broken(self.name_failure(), notes.read_note(job.segment, broken))
        rank = -1 - broken if broken else rank
        cause = job.fate_of(self.engine.slots[rank])
        cause = cause or ("gave up a call" if broken else "has freed the window")
        hint = "it left an accumulate half done" if native.is_for_update and not broken else ""
        if native.is_for_lock and not broken:
            native.accept_loss(rank)
            hint = "it held the lock, which is now free"
        return failures.lost(self.name_failure(), self.engine.members[rank], cause, False, hint)


def _wait_long(engine: ShmWindowEngine, call: str, native: WindowWait) -> None:
    engine.job.check_process()
    complete(_NativeWait(engine, call, native))


class ShmWindow(EngineWindow):
    native: _native.Window

    def __init__(
        self, engine: ShmWindowEngine, sizes: Sequence[int], identity: bytes, layout: WindowLayout
    ) -> None:
        """`identity` names its region of the shared file."""
        super().__init__(engine, sizes)
        wait_long = functools.partial(_wait_long, engine)
        self.native = _native.Window(engine.team, identity, layout, wait_long)

    def view(self, rank: int) -> Array | None:
        return self.native.view(rank)

    def require_usable(self, call: str, rank: int) -> None:
        self.native.require_usable(call, rank)

    def read(self, call: str, rank: int, runs: Runs, out: Array) -> None:
        self.native.copy(call, rank, runs, out, False)

    def write(self, call: str, rank: int, runs: Runs, data: Array) -> None:
        self.native.copy(call, rank, runs, data, True)

    def locking(self, call: str, rank: int, is_shared: bool) -> Lock:
        return self.native.locking(call, rank, is_shared)

    def updating(self, call: str, rank: int) -> Lock:
        return self.native.updating(call, rank)

    def lock_all(self, call: str) -> None:
        self.native.lock_all(call)

    def unlock_all(self) -> None:
        self.native.unlock_all()

    def tell(self, call: str, rank: int, is_post: bool) -> None:
        self.native.tell(call, rank, is_post)

    def take_news(self, call: str, ranks: Sequence[int], is_post: bool, may_wait: bool) -> bool:
        return self.native.take_news(call, ranks, is_post, may_wait)

    def sync(self) -> None:
        _native.memory_fence()

    def release(self, is_collective: bool) -> None:
        self.native.release()
