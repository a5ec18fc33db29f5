"""The compressors of `rankmesh.gradients` as a communication hook for DDP."""

import functools
import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankmesh.bootstrap.adoption import from_torch
from rankmesh.gradients import GradientSync
from rankmesh.gradients.compression import Compression, check_compression
from rankmesh.gradients.state import read_state, write_state
from rankmesh.torch.backend import find_communicator
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.future import Future
from rankmesh.torch.operands import overwrite


class CompressionState:
    """Collective: what `compression_hook` keeps for one DistributedDataParallel model.

    `compression` is as for `GradientSync`. The model's group may have any backend.
    """

    __module__ = "rankmesh.torch"

    def __init__(self, model: DistributedDataParallel, compression: Compression) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(f"model must be a DistributedDataParallel, not {type(model).__name__}")
        check_compression(compression, "mean")
        self._compression = compression
        self._group = group = model.process_group
        self._comm = find_communicator(group) or from_torch(group)
        self._names = {id(each): name for name, each in model.module.named_parameters()}
        self._syncs: dict[tuple[str, ...], GradientSync] = {}  # By their buckets' parameters.
        self._unplaced = write_state(0, {}, ())  # The error of parameters that are in no sync.
        self._earlier_bytes = 0

    @property
    def bytes_sent(self) -> int:
        """The payload of dense gradients that this rank has sent."""
        return self._earlier_bytes + sum(sync.bytes_sent for sync in self._syncs.values())

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's carried error, by parameter name."""
        return _merged([self._unplaced, *(sync.state_dict() for sync in self._syncs.values())])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Collective: replaces this rank's carried error."""
        steps, carried, _ = read_state(state)
        if unknown := sorted(map(str, carried.keys() - self._names.values())):
            raise ValueError(f"the state carries error for {unknown}, which the model lacks")
        self._retire(list(self._syncs))
        self._unplaced = write_state(steps, carried, carried)

    def _retire(self, buckets: list[tuple[str, ...]]) -> None:
        for names in buckets:
            sync = self._syncs.pop(names)
            self._earlier_bytes += sync.bytes_sent
            self._unplaced = _merged([self._unplaced, sync.state_dict()])

    def _sync_for(self, names: tuple[str, ...]) -> GradientSync:
        """DDP regroups its buckets after the first step, and the error follows its parameters."""
        if names not in self._syncs:
            self._retire([old for old in self._syncs if not set(old).isdisjoint(names)])
            sync = GradientSync(self._comm, bucket_bytes=sys.maxsize, compression=self._compression)
            unplaced = self._unplaced["carried"]
            carried = {name: unplaced.pop(name) for name in names if name in unplaced}
            sync.load_state_dict(self._unplaced | {"carried": carried})
            self._syncs[names] = sync
        return self._syncs[names]


def _merged(states: list[dict[str, Any]]) -> dict[str, Any]:
    carried = {name: error for state in states for name, error in state["carried"].items()}
    return states[0] | {"steps": max(state["steps"] for state in states), "carried": carried}


@never_traced
def compression_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """For `model.register_comm_hook(state, compression_hook)`: the mean, sent compressed.

    DDP calls it for each bucket. Sparse gradients are averaged uncompressed.
    """
    buffer = bucket.buffer()
    if buffer.is_sparse:
        work = dist.all_reduce(buffer.div_(state._comm.size), group=state._group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])
    names = tuple(state._names[id(parameter)] for parameter in bucket.parameters())
    gradients, sync = dict(zip(names, bucket.gradients(), strict=True)), state._sync_for(names)
    for name, gradient in gradients.items():
        sync.add(name, gradient)

    @functools.cache
    def failure() -> Exception | None:
        try:
            for name, mean in sync.wait().items():
                overwrite(gradients[name], mean)
        except Exception as error:
            return error
        return None

    one_at_a_time = threading.Lock()

    def outcome() -> Any:
        with one_at_a_time:
            if error := failure():
                raise error
        return buffer

    return Future.of(outcome, buffer, is_ready=lambda: False)
