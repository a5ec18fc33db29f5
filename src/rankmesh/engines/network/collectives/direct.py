"""A fast path to MPI or Gloo, for blocking collectives on whole, contiguous arrays.

It sends the same traffic as `CollectiveEngine.collective`, which other ranks may be using.
Whatever is unusual, slow or wrong is left to that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rankmesh import _native
from rankmesh._native import Kind, Op
from rankmesh.buffers.buffer import ArraySpec, buffer_of
from rankmesh.buffers.dtypes import Array
from rankmesh.diagnostics.calls import Call
from rankmesh.engines.contract import Arrival, Transfer
from rankmesh.engines.network.collectives.delegation import extent_of
from rankmesh.engines.network.collectives.engine import CollectiveEngine
from rankmesh.engines.network.collectives.hashes import hash_of
from rankmesh.engines.network.transports.base import Start, keep_for_good

_MOST_BINDINGS = 1024
_KINDS = (Kind.all_reduce, Kind.broadcast, Kind.all_gather, Kind.all_to_all, Kind.reduce_scatter)
_DONE = Arrival()


class _Binding(NamedTuple):
    """The library's collective for one record."""

    record_hash: Array | None  # None if the call is not compared.
    spec: ArraySpec  # Of the result.
    start: Start
    fold: Op | None  # What is left to do of a reduce_scatter, whose pieces are only exchanged.


class DirectCollectives:
    def __init__(self, engine: CollectiveEngine) -> None:
        self._engine = engine
        self._context = engine.context
        self._process = engine.job.process
        self._ends_soon = engine.network.transport.ends_soon
        self._bindings: dict[bytes, _Binding | None] = {}
        self._maximum = np.empty(4, np.int64)
        self._barrier = hash_of(_native.write_record(Call(Kind.barrier)))
        self._reduce_max: Callable[[Array], Transfer[Arrival] | None] | None = None

    def _can_start(self) -> bool:
        if (
            self._engine.queue
            or self._engine.begun_check
            or self._context.is_troubled
            or self._process.forked
        ):
            return False
        if self._reduce_max is None:
            self._reduce_max = self._find_reduce_max()
        return True

    def _find_reduce_max(self) -> Callable[[Array], Transfer[Arrival] | None] | None:
        """It fills the maximum, or returns the transfer that will."""
        engine, maximum, library = self._engine, self._maximum, self._context.library
        hosts, ends_soon = engine.hosts, self._ends_soon
        if hosts and len(hosts.ranks) == 1:
            inner, result = hosts.inner, buffer_of(maximum)
            call = Call(Kind.all_reduce, x=result, out=result, op=Op.max)

            def reduce_on_host(record_hash: Array) -> Transfer[Arrival] | None:
                maximum[...] = record_hash
                operation = inner.team.run_collective(call)
                return None if operation is None else inner.resume(operation)

            return reduce_on_host
        if hosts or not (
            library and engine.checks_by_hash and engine.has_fast_reduce(self._context.issued)
        ):
            return None
        start = library.bind(Kind.all_reduce, Op.max, 0, maximum.dtype)

        def reduce_in_library(record_hash: Array) -> Transfer[Arrival] | None:
            handle = start(record_hash, maximum)
            if ends_soon(handle):
                return None
            return engine.follow(
                lambda: handle, (record_hash, maximum), self._context.issued, is_flowing=False
            )

        return reduce_in_library

    def _agree(self, record_hash: Array) -> bool:
        if self._reduce_max is None:
            return False
        pending = self._reduce_max(record_hash)
        if pending is None and self._maximum.tobytes() == record_hash.tobytes():
            return True
        self._engine.begun_check = record_hash, pending, self._maximum
        return False

    def _bind(self, call: Call, record: bytes) -> _Binding | None:
        engine, library, array = self._engine, self._context.library, call.x or call.out
        kind, op, size = call.kind, call.op, engine.size
        if not array or kind not in _KINDS or op is Op.mean or engine.network.any_timeout:
            return None
        if call.axis or call.join_axis or call.bounds or call.expected or call.purpose:
            return None
        dtype, shape = array.array.dtype, array.array.shape
        if kind is Kind.all_gather:
            shape = (shape[0] * size, *shape[1:])
        elif kind in (Kind.all_to_all, Kind.reduce_scatter) and shape[0] % size:
            return None
        elif kind is Kind.reduce_scatter:
            shape = (shape[0] // size, *shape[1:])
        if dtype.kind not in "biufc" or (call.out and call.out.array.shape != shape):
            return None
        if not engine.delegates(call, extent_of([record], size), sequence=1):
            return None
        assert library
        record_hash = hash_of(record) if op is Op.none or engine.settings.check else None
        spec = array.spec._replace(shape=shape)
        if kind is not Kind.reduce_scatter:
            return _Binding(record_hash, spec, library.bind(kind, op, call.root, dtype), None)
        return _Binding(record_hash, spec, library.bind(Kind.all_to_all, Op.none, 0, dtype), op)

    def run(self, call: Call) -> Arrival | Transfer[Arrival] | None:
        context, kind, source, result = self._context, call.kind, call.x, call.out
        if kind is Kind.barrier:
            return self._run_barrier()
        if call.wants_counts or not (context.library and self._can_start()):
            return None
        if (source and source.host_copy) or (result and result.host_copy):
            return None
        record = _native.write_record(call)
        try:
            binding = self._bindings[record]
        except KeyError:
            if len(self._bindings) >= _MOST_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[record] = self._bind(call, record)
        if binding is None:
            return None
        record_hash, spec, start, fold = binding
        try:
            out = result.array if result else np.empty(spec.shape, spec.dtype)
            target = out if fold is None else np.empty((self._engine.size, out.size), out.dtype)
        except MemoryError:
            return None
        x = source.array if source else out
        if x is out:
            if not (x.flags.carray and (kind is Kind.all_reduce or kind is Kind.broadcast)):
                return None
        elif (
            kind is Kind.broadcast
            or not (x.flags.c_contiguous and x.flags.aligned and out.flags.carray)
            or np.may_share_memory(x, out)
        ):
            return None

        try:
            if record_hash is not None and not self._agree(record_hash):
                return None
            handle = start(x, target)
            context.issued += 1
            has_ended = self._ends_soon(handle)
        except BaseException as error:
            self._give_up(error, (x, target, record_hash))
            raise

        def finish() -> Arrival:
            if fold:
                _native.fold(out, list(target), fold)
            return _DONE if result else Arrival(out, spec)

        if has_ended:
            return finish()
        return self._engine.follow_as(record, handle, (x, target), context.issued - 1, finish)

    def _run_barrier(self) -> Arrival | None:
        try:
            if not (self._can_start() and self._agree(self._barrier)):
                return None
            self._context.issued += 1
        except BaseException as error:
            self._give_up(error, self._barrier)
            raise
        return _DONE

    def _give_up(self, reason: BaseException, arrays: object) -> None:
        keep_for_good((arrays, self._maximum))  # The library may still be using them.
        self._engine.revoke(reason)
