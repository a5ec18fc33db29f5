"""Fetching what the other hosts' ranks are doing, for `rankmesh status`."""

import os
import time

from rankmesh.diagnostics.deadlock import WaitState
from rankmesh.engines.network import frames
from rankmesh.engines.network.context_table import ContextTable
from rankmesh.engines.network.endpoint import Endpoint
from rankmesh.engines.shm import notes

_MOST_WAITS = 16


class RemoteStatus:
    """Each answer goes to that rank's slot in this host's shared file, on this host's clock."""

    def __init__(self, endpoint: Endpoint, contexts: ContextTable, hosts: tuple[int, ...]) -> None:
        self._endpoint, self._contexts = endpoint, contexts
        self._job = endpoint.job
        self._remote = [rank for rank, host in enumerate(hosts) if host != hosts[endpoint.rank]]
        endpoint.handlers |= {frames.ASK_STATUS: self._on_question, frames.STATUS: self._on_answer}

    def ask(self) -> None:
        for rank in self._remote:
            if ending := self._contexts.endings.get(rank):
                self._write(rank, WaitState(ended=ending.cause))
            else:
                self._endpoint.post(rank, frames.ASK_STATUS)

    def _on_question(self, peer: int) -> None:
        job = self._job
        job.watch.post_sample()
        own = job.watch.posted[0]
        state = WaitState(
            waits=own.get("waits", [])[:_MOST_WAITS],
            running_at=own.get("running_at", ""),
            pid=os.getpid(),
            last_call=job.segment.slot(job.slot).last_call / 1e9,
        )
        self._endpoint.post(peer, frames.STATUS, state, time.monotonic())

    def _on_answer(self, peer: int, state: WaitState, their_time: float) -> None:
        shift = time.monotonic() - their_time
        state["last_call"] += shift
        for wait in state["waits"]:
            wait["since"] += shift
        self._write(peer, state)

    def _write(self, rank: int, state: WaitState) -> None:
        state["sampled_at"] = time.monotonic()
        notes.post_wait_state(self._job.segment, rank, state)
