"""What a collective on the GPU waits for, and what is left of it once it is enqueued."""

import time
from collections.abc import Callable
from typing import Any

from rankmesh import errors
from rankmesh.buffers import cuda
from rankmesh.diagnostics import failures
from rankmesh.diagnostics.wording import name_error
from rankmesh.engines.background import background
from rankmesh.engines.composite import Steps, Task
from rankmesh.engines.contract import Arrival, Engine
from rankmesh.engines.nccl.group import NAP, Group
from rankmesh.engines.network.collectives.operation import BackendOperation
from rankmesh.engines.network.frames import Departure
from rankmesh.engines.network.transfer import TransportEngine


class Enqueued(Arrival):
    """A result that is there only after the event `end`."""

    end: Any


class StreamTask(Task[Arrival]):
    """Has the program's streams wait for the kernels only when it takes the result.

    Until then, what the program enqueues runs beside them.
    """

    def __init__(
        self, engine: Engine, steps: Steps[Arrival], describe: Callable[[], str], device: Any
    ) -> None:
        self._device = device
        self._stream = cuda.current_stream(device)
        super().__init__(engine, steps, describe)

    def result_value(self) -> Arrival:
        arrival = super().result_value()
        if isinstance(arrival, Enqueued):
            cuda.follow(arrival.end, self._device)
            # A request takes its result once, perhaps in a thread that only asks if it is done.
            if cuda.current_stream(self._device) != self._stream:
                with cuda.using(self._stream):
                    cuda.follow(arrival.end, self._device)
                    if arrival.array is not None:
                        cuda.adopt(arrival.array)
        return arrival


class GpuOperation(BackendOperation):
    """A step of a collective that calls CUDA."""

    def attempt(self, work: Callable[["GpuOperation"], Any]) -> None:
        if self.done():
            return
        failure = None
        try:
            self.value = work(self)
        except Exception as error:
            failure = error
        with self.engine.endpoint.lock:
            self.complete(failure)

    def fail_by_library(self, error: Exception) -> None:
        self.abandon(errors.Error(f"{self.name_failure()}: the GPU gave {name_error(error)}"))


class Admission(BackendOperation):
    """Done when a collective is no longer held back. Whoever waits for it asks."""

    def __init__(self, engine: TransportEngine, sequence: int, admit: Callable[[], bool]) -> None:
        super().__init__(engine, sequence)
        self._admit = admit

    def done(self) -> bool:
        if self.outcome is None and self._admit():
            with self.engine.endpoint.lock:
                self.complete(None)
        return super().done()


class Kernels(BackendOperation):
    """Stands for a communicator's kernels, which outlive their calls. No thread follows it.

    While it is pending, this rank hears of lost ones, and neither lets go of the communicator nor
    leaves the job: either would abort kernels that the peers count on.
    """

    def __init__(self, engine: TransportEngine, sequence: int, group: Group) -> None:
        super().__init__(engine, sequence)
        self._group = group

    def extend_to(self, sequence: int) -> bool:
        """Under the transport's lock, with the group in use. False if it has finished."""
        self._sequence = sequence
        if self.engine.context.is_troubled:
            self.review()
        return self.outcome is None

    def done(self) -> bool:
        sequence = self._sequence
        if self.outcome is None and self._group.is_idle():
            with self.engine.endpoint.lock:
                if sequence == self._sequence:
                    self.complete(None)
        return super().done()

    def finish(self, outcome: Arrival | BaseException) -> None:
        super().finish(outcome)
        background.forget(self)

    def fail_by_loss(self, peer: int, departure: Departure) -> None:
        def break_if_needed() -> None:
            if not self._group.is_idle():  # Breaking the communicator aborts its kernels.
                cause, is_orderly, _ = departure
                self.engine.revoke(failures.lost(self.name_failure(), peer, cause, is_orderly))

        # The progress thread must not call CUDA, which can block.
        self.engine.endpoint.transport.helpers.run(break_if_needed)

    def see_out(self) -> None:
        """The communicator has been freed, perhaps by a finalizer, which must take no lock."""
        context = self.engine.context

        def follow() -> None:
            while not (context.is_closed or self.done()):
                time.sleep(NAP)

        if self.outcome is None and not context.is_closed:
            self.engine.endpoint.transport.helpers.run(follow)
