"""The methods that torch calls, under the names and conventions that it has.

A process group and a c10d backend have the same ones: see group.py and c10d_backend.py.
"""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rankmesh import errors
from rankmesh._native import Kind
from rankmesh.comm.communicator import Communicator
from rankmesh.core.arguments import ANY
from rankmesh.diagnostics.autograd import refuse_tracing
from rankmesh.diagnostics.calls import Purpose
from rankmesh.torch import direct, moves, reductions
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.operands import Operands
from rankmesh.torch.refusals import (
    ArgumentError,
    as_runtime_error,
    count_modes,
    is_tracing,
)
from rankmesh.torch.work import Start, Work

NAME = "rankmesh"
FINISHED = Work([], [], [])

Builder = Callable[..., Start]
Tensors = Sequence[Any]
_c10d = torch._C._distributed_c10d
_NO_TIME = datetime.timedelta(0)


def _only(items: Any) -> Any:
    """torch passes a list with one item for each device of a rank."""
    if type(items) is not list and isinstance(items, torch.Tensor):  # The second test is slow.
        return items
    if len(items) != 1:
        raise ArgumentError(f"a rank passes one tensor or one list to a call, not {len(items)}")
    return items[0]


def _list_of(lists: Any) -> list[Any]:
    """From `[[a, b]]`, `[a, b]`, or the `[]` of a rank that is not the root."""
    return list(_only(lists) if lists and not isinstance(lists[0], torch.Tensor) else lists)


def _options(given: Any, kind: type, field: str) -> Any:
    """The group's own methods also take an operation or a root in place of the options."""
    if type(given) is kind:
        return given
    made = kind()
    if given is not None:
        setattr(made, field, given)
    return made


def _each_pair(builder: Builder) -> Builder:
    def plan_all(
        operands: Operands, comm: Communicator, outputs: Tensors, inputs: Tensors, *rest: Any
    ) -> Start:
        plans = [
            builder(operands, comm, *pair, *rest) for pair in zip(outputs, inputs, strict=True)
        ]
        return lambda later: [request for start in plans for request in start(later)]

    return plan_all


@never_traced
class Collectives:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._unfinished: dict[object, Work] = {}  # Their tensors are filled when someone asks.

    def _run(self, kind: Kind, later: bool, results: Tensors, builder: Builder, *args: Any) -> Work:
        operands = Operands(later)
        try:
            try:
                refuse_tracing()
                start = builder(operands, self.comm, *args)
            except Exception:
                with self.comm._refusing(kind, Purpose.ARRAYS):
                    raise
            requests = start(later)
        except (TypeError, ValueError) as error:
            raise as_runtime_error(error) from None
        if not later:
            for finish in operands.finishers:
                finish()
            if self._unfinished:
                self.finish_completed()
            return FINISHED
        work = Work(requests, operands.finishers, list(results))
        if operands.finishers:
            self._remember(work, operands.finishers)
        return work

    def _may_hurry(self, opts: Any) -> bool:
        return not (
            opts is None or opts.asyncOp or self._unfinished or is_tracing() or count_modes()
        )

    def _remember(self, work: Work, finishers: list[Callable[[], object]]) -> None:
        """Only until it is finished, since it holds on to its tensors."""
        self.finish_completed()
        unfinished, key = self._unfinished, object()
        finishers.append(lambda: unfinished.pop(key, None))
        unfinished[key] = work

    def finish_completed(self) -> None:
        for key, work in list(self._unfinished.items()):
            if not work.finish_unasked():
                break
            self._unfinished.pop(key, None)

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Work:
        opts = _options(opts if op is None else op, _c10d.AllreduceOptions, "reduceOp")
        own = [_only(tensors)]
        if self._may_hurry(opts) and direct.all_reduce(self.comm, own[0], opts.reduceOp):
            return FINISHED
        return self._run(
            Kind.all_reduce, opts.asyncOp, own, reductions.all_reduce, own, opts.reduceOp
        )

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        opts = _options(opts, _c10d.AllreduceCoalescedOptions, "reduceOp")
        return self._run(
            Kind.all_reduce, opts.asyncOp, tensors, reductions.all_reduce, tensors, opts.reduceOp
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        opts, tensor = _options(opts, _c10d.ReduceOptions, "rootRank"), _only(tensors)
        op = opts.reduceOp if op is None else dist.ReduceOp(op)
        return self._run(
            Kind.reduce, opts.asyncOp, [tensor], reductions.reduce, tensor, op, opts.rootRank
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        opts, output = _options(opts, _c10d.ReduceScatterOptions, "reduceOp"), _only(outputs)
        call = reductions.reduce_scatter, output, _list_of(inputs), opts.reduceOp
        return self._run(Kind.reduce_scatter, opts.asyncOp, [output], *call)

    def reduce_scatter_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        opts = _options(opts, _c10d.ReduceScatterOptions, "reduceOp")
        if self._may_hurry(opts) and direct.reduce_scatter(
            self.comm, output, tensor, opts.reduceOp
        ):
            return FINISHED
        call = reductions.reduce_scatter_single, output, tensor, opts.reduceOp
        return self._run(Kind.reduce_scatter, opts.asyncOp, [output], *call)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(opts, _c10d.ReduceScatterOptions, "reduceOp")
        call = _each_pair(reductions.reduce_scatter_single), outputs, inputs, opts.reduceOp
        return self._run(Kind.reduce_scatter, opts.asyncOp, outputs, *call)

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> Work:
        opts = opts if root is None else root
        opts, tensor = _options(opts, _c10d.BroadcastOptions, "rootRank"), _only(tensors)
        if self._may_hurry(opts) and direct.broadcast(self.comm, tensor, opts.rootRank):
            return FINISHED
        call = moves.broadcast, tensor, opts.rootRank
        return self._run(Kind.broadcast, opts.asyncOp, [tensor], *call)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = _list_of(outputs)
        call = moves.all_gather, parts, _only(inputs)
        return self._run(Kind.all_gather, _is_async(opts), parts, *call)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        call = _each_pair(moves.all_gather), zip(*outputs, strict=True), inputs
        results = [tensor for of_rank in outputs for tensor in of_rank]
        return self._run(Kind.all_gather, _is_async(opts), results, *call)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        if self._may_hurry(opts) and direct.all_gather(self.comm, output, tensor):
            return FINISHED
        call = moves.all_gather_single, output, tensor
        return self._run(Kind.all_gather, _is_async(opts), [output], *call)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        call = _each_pair(moves.all_gather_single), outputs, inputs
        return self._run(Kind.all_gather, _is_async(opts), outputs, *call)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        opts, parts = _options(opts, _c10d.GatherOptions, "rootRank"), _list_of(outputs)
        call = moves.gather, parts, _only(inputs), opts.rootRank
        return self._run(Kind.gather, opts.asyncOp, parts, *call)

    def gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        opts = _options(opts, _c10d.GatherOptions, "rootRank")
        call = moves.gather_single, output, tensor, opts.rootRank
        return self._run(Kind.gather, opts.asyncOp, [output], *call)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        opts, output = _options(opts, _c10d.ScatterOptions, "rootRank"), _only(outputs)
        call = moves.scatter, output, _list_of(inputs), opts.rootRank
        return self._run(Kind.scatter, opts.asyncOp, [output], *call)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = moves.all_to_all, outputs, inputs
        return self._run(Kind.all_to_all, _is_async(opts), outputs, *call)

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        splits = output_splits, input_splits
        if self._may_hurry(opts) and direct.all_to_all(self.comm, output, tensor, *splits):
            return FINISHED
        call = moves.all_to_all_single, output, tensor, *splits
        return self._run(Kind.all_to_all, _is_async(opts), [output], *call)

    # Older names, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> Work:
        """As on Gloo, it also waits for the group's earlier collectives."""
        if is_tracing() or count_modes():
            with self.comm._refusing(Kind.barrier, Purpose.ARRAYS):
                refuse_tracing()
        timeout = _NO_TIME if opts is None else opts.timeout
        if not (self._unfinished or _is_async(opts) or timeout > _NO_TIME):
            self.comm.barrier()
            return FINISHED
        work = Work([self.comm.barrier(async_op=True)], [self.finish_completed], [])
        if not _is_async(opts):
            work.wait(max(timeout, _NO_TIME))
        return work

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:
        # torch's messages have no shape: a receiver may lay the elements out as it likes.
        refuse_tracing()
        try:
            tensor = _only(tensors)
            x = Operands(True).array(tensor).reshape(-1)
            return Work([self.comm.isend(x, dstRank, tag)], [], [tensor])
        except (TypeError, ValueError) as error:
            raise as_runtime_error(error) from None

    def recv(self, tensors: Any, srcRank: Any, tag: int = 0) -> Work:
        refuse_tracing()
        try:
            tensor, operands = _only(tensors), Operands(True)
            out = operands.output(tensor, (tensor.numel(),))
            return Work([self.comm.irecv(srcRank, tag, out=out)], operands.finishers, [tensor])
        except (TypeError, ValueError) as error:
            raise as_runtime_error(error) from None

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self.recv(tensors, ANY, tag)

    def shutdown(self) -> None:
        self.finish_completed()
        self.comm.free()

    def abort(self) -> None:
        """What is pending fails, here and on the other ranks."""
        if not self.comm._freed:
            self.comm._engine.revoke(errors.Error("the process group was aborted"))
        self.comm.free()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.comm._configure(stall_timeout=timeout.total_seconds())

    def describe(self, description: str) -> None:
        """Reports call the group by its `group_desc`, if the program gave one."""
        if description not in ("undefined", "default_pg"):
            self.comm.name = description


def _is_async(opts: Any) -> bool:
    return opts is None or bool(opts.asyncOp)
