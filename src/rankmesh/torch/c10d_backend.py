"""The backend that torch's own process group dispatches to, from torch 2.14."""

import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rankmesh import errors
from rankmesh.comm.communicator import Communicator
from rankmesh.torch.collectives import NAME, Collectives
from rankmesh.torch.compiling import never_traced
from rankmesh.torch.work import Work, WorkForCpp

_c10d = torch._C._distributed_c10d
_MILLISECOND = datetime.timedelta(milliseconds=1)

CAN_BE_SUBCLASSED = torch.__version__ >= "2.14.0a0"
METHODS_WITH_WORK = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("alltoall", "all_to_all_single", "send", "recv", "recv_anysource"),
)


class _Caller(threading.local):
    works: list[Work] | None = None
    """Where a caller in Python collects the works of its call; see interception.py."""


caller = _Caller()


@never_traced
class Backend(_c10d.Backend):  # type: ignore[misc, name-defined]
    # Torch asks this only of an accelerator's backend, and would then split NCCL's groups from it.
    supports_splitting = False
    # Torch's own versions of these recurse without end in a subclass.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_time_estimate = supports_window = False

    def __init__(self, comm: Communicator, timeout: datetime.timedelta) -> None:
        super().__init__(comm.rank, comm.size)
        self.collectives = Collectives(comm)
        self.set_timeout(timeout)

    @property
    def options(self) -> Any:
        return _c10d.Backend.Options(NAME, self._timeout)

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._timeout = timeout
        self.collectives.set_timeout(timeout)

    def shutdown(self) -> None:
        self.collectives.shutdown()

    def abort(self) -> None:
        self.collectives.abort()

    def _get_sequence_number_for_group(self) -> int:
        """Torch compares these under TORCH_DISTRIBUTED_DEBUG. The engine does so on its own."""
        return 0

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Every rank that waits names all of the late ones, and not only rank 0."""
        comm = self.collectives.comm
        timeout = opts.timeout if opts.timeout >= datetime.timedelta(0) else self._timeout
        try:
            comm.barrier(async_op=True).wait(timeout.total_seconds())
        except errors.TimeoutError as error:
            # Programs look for Gloo's words.
            summary = f"Rank {comm.rank} timed out in monitoredBarrier"
            if late := ", ".join(map(str, error.ranks)):
                summary += f". Rank{'s' * (len(error.ranks) > 1)} {late} failed to pass "
                summary += f"monitoredBarrier in {timeout // _MILLISECOND} ms"
            raise errors.TimeoutError(f"{summary}.\n{error}", error.ranks) from None
        self.collectives.finish_completed()

    def split(self, store: Any, ranks: Sequence[int], opts: Any) -> Any:
        comm = self.collectives.comm.subgroup(ranks)
        if comm is None:
            return NonMember(0, 1)
        comm.name = f"group {opts.group_name}"
        return Backend(comm, opts._timeout)


class NonMember(_c10d.Backend):  # type: ignore[misc, name-defined]
    """What `split` gives a rank that is left out, since torch crashes on None."""


def _dispatched(name: str) -> Callable[..., Work]:
    collective = getattr(Collectives, name)

    @never_traced
    def method(self: Backend, *args: Any) -> Work:
        work: Work = collective(self.collectives, *args)
        if (works := caller.works) is not None:
            works.append(work)
        elif collective is Collectives.allreduce and args[0][0].dtype is torch.float16:
            return WorkForCpp(work)
        return work

    return method


for _name in METHODS_WITH_WORK:
    setattr(Backend, _name, _dispatched(_name))
Backend.allreduce_sparse = Backend.allreduce
