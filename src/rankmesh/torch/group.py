"""A process group in place of torch's own, for releases in which Python cannot be a backend."""

from typing import Any

import torch
import torch.distributed as dist

from rankmesh.comm.communicator import Communicator
from rankmesh.torch.collectives import NAME, Collectives
from rankmesh.torch.compiling import never_traced


@never_traced
class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, comm: Communicator, store: Any) -> None:
        dist.ProcessGroup.__init__(self, comm.rank, comm.size)
        Collectives.__init__(self, comm)
        self._store = store
        self._name = self._description = ""

    def _get_backend(self, device: Any) -> "ProcessGroup":
        """The group stands in for the compiled object that torch asks what it supports."""
        return self

    get_backend = _get_backend
    supports_coalescing = supports_shrinking = supports_splitting = supports_time_estimate = False

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self.describe(description)

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]
