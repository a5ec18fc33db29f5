"""How ranks that another project has started find out about each other, before there is a job."""

import datetime
import math
import os
import pickle
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from rankmesh import errors
from rankmesh.bootstrap import shutdown
from rankmesh.bootstrap.detection import Launch, is_typed_into_slurm_shell, way_out
from rankmesh.bootstrap.stores import Store
from rankmesh.bootstrap.torch_variables import has_own_address
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.wording import name_error, name_ranks
from rankmesh.engines.network.transports.base import mpi_tolerates_losses

_EXTRAS = {"mpi4py.MPI": "mpi", "torch.distributed": "torch"}


def require(module: str, needer: str, advice: str = "") -> Any:
    """`needer` completes "... mpi4py.MPI"."""
    try:
        return import_module(module)
    except ImportError as error:
        raise errors.Error(
            f"{needer} {module}: install rankmesh with its [{_EXTRAS[module]}] extra{advice}"
        ) from error
    except RuntimeError as error:  # What mpi4py raises when it finds no library.
        raise errors.Error(
            f"{needer} {module}, which cannot load ({name_error(error).splitlines()[0]}): "
            f"install an MPI library, for example with `pip install mpich`{advice}"
        ) from error


def start_mpi(needer: str, advice: str = "") -> Any:
    """mpi4py.MPI, initialised. Any other call into MPI would kill the process."""
    if mpi_tolerates_losses():  # After a loss, the barrier in MPI_Finalize may never end.
        os.environ.setdefault("OMPI_MCA_async_mpi_finalize", "1")
    mpi = require("mpi4py.MPI", needer, advice)
    if mpi.Is_finalized():
        raise errors.Error(f"{needer} MPI, and the program has already called MPI.Finalize")
    if not mpi.Is_initialized():
        mpi.Init_thread()
        # The program has turned mpi4py.rc.initialize off, so it may yet make these calls itself.
        mpi.Init = lambda: None
        mpi.Init_thread = lambda required=mpi.THREAD_MULTIPLE: mpi.Query_thread()

        def finalize(has_failed: bool) -> None:
            if not (has_failed or mpi.Is_finalized()):
                mpi.Finalize()

        shutdown.after_leaving.append(finalize)
    return mpi


def _wait_until(
    condition: Callable[[], object], timeout: float | None, late: Callable[[], list[int]]
) -> None:
    """The libraries' own waits would be deaf to Ctrl-C and to the `timeout` setting."""
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > (timeout or math.inf):
            ranks = late()
            awaited = name_ranks(ranks) if ranks else "the other ranks"
            raise errors.TimeoutError(f"joining timed out waiting for {awaited}", ranks)
        time.sleep(min(waited / 10, 0.25))


class Rendezvous(ABC):
    """All ranks make the same calls in the same order."""

    rank: int
    size: int
    mpi_comm: Any = None

    @abstractmethod
    def gather(self, own: object) -> list[Any]:
        """Every rank's object."""

    def store_among(self, ranks: Sequence[int]) -> Store:
        """For the ranks of one host. Each rank passes those of its own."""
        return _GatheringStore(self, ranks[0])

    def torch_store(self, is_one_host: bool) -> Any:
        """Rank 0 serves it, on loopback if that is enough."""
        distributed = import_module("torch.distributed")
        host, store = "127.0.0.1" if is_one_host else socket.gethostname(), None
        if self.rank == 0:
            listener = socket.create_server((host if is_one_host else "", 0), backlog=self.size)
            store = distributed.TCPStore(
                "127.0.0.1",
                listener.getsockname()[1],
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        host, port = self.gather((host, store.port) if store else None)[0]
        return store or distributed.TCPStore(host, port)


class _GatheringStore:
    """Enough of a store for `connect`: a host's first rank sets one key, and the others get it."""

    def __init__(self, rendezvous: Rendezvous, first: int) -> None:
        self._rendezvous = rendezvous
        self._first = first
        self._value = b""

    def set(self, key: str, value: bytes) -> None:
        self._value = self._rendezvous.gather(value)[self._first]

    def get(self, key: str) -> bytes:
        self._value = self._value or self._rendezvous.gather(None)[self._first]
        return self._value


class MpiRendezvous(Rendezvous):
    def __init__(self, comm: Any, timeout: float | None = None) -> None:
        self.rank, self.size, self.mpi_comm = comm.rank, comm.size, comm
        try:
            _wait_until(comm.Ibarrier().Test, timeout, list)
        except BaseException:  # MPI could otherwise never finalise.
            import_module("mpi4py.run").set_abort_status(1)
            raise

    def gather(self, own: object) -> list[Any]:
        everyone: list[Any] = self.mpi_comm.allgather(own)
        return everyone


class HostRendezvous(Rendezvous):
    def __init__(self, comm: Communicator) -> None:
        self.rank, self.size, self._comm = comm.rank, comm.size, comm

    def gather(self, own: object) -> list[Any]:
        everyone: list[Any] = self._comm.all_gather_object(own)
        return everyone


class TorchRendezvous(Rendezvous):
    def __init__(self, store: Any, rank: int, size: int, timeout: float | None) -> None:
        self.rank, self.size = rank, size
        self._prefixed = import_module("torch.distributed").PrefixStore
        self._timeout = timeout
        self._round = 0
        self._store = self._prefixed(self._find_name(self._prefixed("rankmesh", store)), store)

    def _find_name(self, store: Any) -> str:
        """A store may serve several worlds, and outlives torchrun's restarts with all their keys.

        So rank 0 calls out a fresh name. Each other rank answers whatever it hears with a fresh one
        of its own, under which rank 0, once it has all answers, confirms.
        """
        own, heard = os.urandom(16).hex(), ""
        if self.rank == 0:
            store.set("call", own)
            keys = {rank: f"{own}/{rank}" for rank in range(1, self.size)}
            _wait_until(
                lambda: store.check(list(keys.values())),
                self._timeout,
                lambda: [rank for rank, key in keys.items() if not store.check([key])],
            )
            for key in keys.values():
                store.set(store.get(key).decode(), own)
            return own

        def is_confirmed() -> bool:
            nonlocal heard
            if store.check(["call"]) and (call := store.get("call").decode()) != heard:
                heard = call
                store.set(f"{call}/{self.rank}", own)
            return bool(store.check([own]))

        _wait_until(is_confirmed, self._timeout, list)
        return str(store.get(own).decode())

    def gather(self, own: object) -> list[Any]:
        self._round += 1
        store = self._prefixed(f"round{self._round}", self._store)
        store.set(str(self.rank), pickle.dumps(own))
        keys = [str(rank) for rank in range(self.size)]
        if store.add("arrivals", 1) == self.size:
            store.set("all", pickle.dumps([store.get(key) for key in keys]))
        _wait_until(
            lambda: store.check(["all"]),
            self._timeout,
            lambda: [int(key) for key in keys if not store.check([key])],
        )
        return [pickle.loads(each) for each in pickle.loads(store.get("all"))]

    def store_among(self, ranks: Sequence[int]) -> Store:
        store: Store = self._prefixed(f"host{ranks[0]}", self._store)
        return store

    def torch_store(self, is_one_host: bool) -> Any:
        return self._store


def _has_heard_from_launcher(mpi: Any) -> bool:
    """A library that does not speak its launcher's protocol starts alone, and says nothing."""
    if mpi.get_vendor()[0] == "Open MPI":  # It speaks only PMIx, and has an APPNUM even alone.
        return any(name.startswith("PMIX_SERVER_URI") for name in os.environ)
    return mpi.COMM_WORLD.Get_attr(mpi.APPNUM) is not None


def _rendezvous_on_mpi(launch: Launch, timeout: float | None) -> Rendezvous:
    advice = way_out(launch)
    if launch.size:
        claim = f"{launch.launcher} started {launch.size} ranks"
    else:
        claim = f"{launch.launcher} started an unknown number of ranks"
        claim += f" (at least {launch.least})" * (launch.least > 1)
    if is_typed_into_slurm_shell():
        raise errors.Error(f"{claim}, and only this one has left its shell to run Python{advice}")
    mpi = start_mpi(f"{claim}, which need", advice)
    comm = mpi.COMM_WORLD
    is_unheard = comm.size == 1 and not _has_heard_from_launcher(mpi)
    if is_unheard or comm.size < launch.least or comm.size != (launch.size or comm.size):
        raise errors.Error(
            f"{claim}, and mpi4py's MPI library sees {comm.size}: use the launcher that came with "
            f"that library{advice}"
        )
    return MpiRendezvous(comm, timeout)


def open_rendezvous(launch: Launch, engine: str | None, timeout: float | None) -> Rendezvous:
    has_address = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
    # An outer `rankmesh run` gives one address to all the jobs that its ranks start.
    wants_torch = engine in ("gloo", "nccl") and has_address and not has_own_address()
    if not (launch.size and (launch.is_torchs or wants_torch)):
        return _rendezvous_on_mpi(launch, timeout)
    needer = f"{launch.launcher} started {launch.size} ranks, which need"
    distributed = require("torch.distributed", needer, way_out(launch))
    if distributed.is_initialized() and distributed.get_world_size() == launch.size:
        store = distributed.distributed_c10d._get_default_store()
    elif has_address:
        limit = datetime.timedelta(seconds=timeout or 86400)
        store, _, _ = next(
            distributed.rendezvous("env://", launch.rank, launch.size, timeout=limit)
        )
    else:
        raise errors.Error(
            f"RANK and WORLD_SIZE say that this is one of {launch.size} ranks, which need "
            "MASTER_ADDR and MASTER_PORT to find each other: set those, or use `rankmesh run`"
            + way_out(launch)
        )
    return TorchRendezvous(store, launch.rank, launch.size, timeout)
