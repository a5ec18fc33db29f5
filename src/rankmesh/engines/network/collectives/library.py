"""Moving the data of a collective on which the ranks agree: by MPI or Gloo, or by messages."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rankmesh.buffers.buffer import Buffer
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.composite import Steps
from rankmesh.engines.contract import Arrival, Engine, Subcontext, Transfer
from rankmesh.engines.generic import carry_out
from rankmesh.engines.generic.agreement import share
from rankmesh.engines.generic.route import Route
from rankmesh.engines.network.collectives.delegation import Extent, flatten, suits_library
from rankmesh.engines.network.collectives.operation import BackendOperation
from rankmesh.engines.network.message_engine import MessageEngine
from rankmesh.engines.network.transports.base import Handle, Library, keep_for_good

_LEAST_LIBRARY_BYTES = 2**15  # Less does not repay making the library's own communicator.


class LibraryEngine(MessageEngine):
    def perform(self, call: Call, agreed: Arrival, extent: Extent) -> Steps[Arrival]:
        sequence, network = agreed.tag, self.network
        if not (
            extent.nbytes * self.size > _LEAST_LIBRARY_BYTES
            and suits_library(network.transport, call, extent, self.size, self.settings)
            and (library := (yield from self._library(sequence)))
        ):
            return (yield from carry_out(self, call, agreed))
        # After a timeout the program has its arrays back, and the library would go on using them.
        private = network.any_timeout
        backend_call, finish = flatten(call, agreed, extent, self.rank, self.size, private)
        yield self._follow(partial(library.start, backend_call), backend_call, sequence)
        return finish()

    def _follow(self, start: Callable[[], Handle], arrays: object, sequence: int) -> Transfer[Any]:
        """The library goes on using `arrays` even if the operation is given up."""
        with self.network.lock:
            operation = self._enter(BackendOperation(self, sequence))
            operation.value = arrays
            if not operation.done():
                self.endpoint.flowing.add(operation)
            try:
                self.network.transport.follow(start(), operation.complete)
            except BaseException as error:
                keep_for_good(arrays)
                operation.abandon(error)
                raise
        return operation

    def _library(self, sequence: int) -> Steps[Library | None]:
        """Making one takes a thread on every member, so it is put off until each has one free."""
        context, network = self.context, self.network
        if context.has_sought_library:
            return context.library
        has_thread = network.makers.acquire(blocking=False)
        try:
            if not all((yield from share(Route(self, sequence), has_thread))):
                return None
            context.has_sought_library = True
            operation = self._enter(BackendOperation(self, sequence))

            def make() -> None:
                failure = None
                try:
                    context.library = network.transport.make_library(self.members, context.identity)
                except Exception as error:
                    failure = error
                with network.lock:
                    operation.complete(failure)

            network.transport.helpers.run(make)
            yield operation
        finally:
            if has_thread:
                network.makers.release()
        return context.library


class Leaders(LibraryEngine):
    """Some ranks of another engine, whose messages and whose library's place they borrow."""

    def __init__(self, whole: LibraryEngine, ranks: Sequence[int]) -> None:
        super().__init__(whole.network, [whole.members[rank] for rank in ranks], whole.context)
        self._whole: LibraryEngine = weakref.proxy(whole)
        self._ranks = ranks

    def send(self, x: Buffer, dest: int, tag: int, subcontext: Subcontext) -> Transfer[Arrival]:
        return self._whole.send(x, self._ranks[dest], tag, subcontext)

    def receive(
        self, out: Buffer | None, source: int, tag: int, subcontext: Subcontext, **how: bool
    ) -> Transfer[Arrival]:
        return self._whole.receive(out, self._ranks[source], tag, subcontext, **how)

    def derive(self, ranks: Sequence[int], identity: bytes) -> Engine:
        return self._whole.derive([self._ranks[rank] for rank in ranks], identity)
