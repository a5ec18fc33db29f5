"""From a rendezvous to a world: which ranks share a host, and which engine joins them."""

import os
import socket
import time
import warnings
import weakref
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from rankmesh import errors
from rankmesh._native import SlotState
from rankmesh.bootstrap import shutdown
from rankmesh.bootstrap.attach import as_world, check_engine
from rankmesh.bootstrap.detection import Launch
from rankmesh.bootstrap.rendezvous import (
    HostRendezvous,
    MpiRendezvous,
    Rendezvous,
    open_rendezvous,
    require,
    start_mpi,
)
from rankmesh.bootstrap.shared_file import connect_on_host, whereabouts
from rankmesh.comm.base import digest
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.mpi_export import mpi_worlds
from rankmesh.diagnostics.wording import name_ranks, table
from rankmesh.engines.contract import Engine
from rankmesh.engines.hierarchical.engine import SpanningEngine
from rankmesh.engines.network.collectives.engine import NetworkEngine
from rankmesh.engines.network.network import Network
from rankmesh.engines.network.transports.base import Transport, mpi_tolerates_losses
from rankmesh.engines.shm.job import Job
from rankmesh.geometry.placement import Placement
from rankmesh.settings import GRACE_SECONDS, Settings

if TYPE_CHECKING:
    from rankmesh.engines.nccl.group import Gpus

# Ranks choose their methods by these, so they must not differ.
_COMMON_SETTINGS = ("engine", "reproducible", "check", "chunk_bytes")


class _Introduction(NamedTuple):
    host: tuple[str, bytes, int]
    common_settings: tuple[object, ...]
    has_timeout: bool
    lack: str | None  # What the named engine needs, and this rank does not have.


def join_launch(launch: Launch, settings: Settings) -> Communicator:
    if launch.is_torchs:
        check_engine(settings, launch.least)
    comm = join(open_rendezvous(launch, settings.engine, settings.timeout), settings, ends_job=True)
    shutdown.notice_exit_codes()
    return comm


def join(rendezvous: Rendezvous, settings: Settings, *, ends_job: bool = False) -> Communicator:
    everyone = _introduce(rendezvous, settings)
    hosts = _number_hosts(everyone)
    slots = _ranks_by_value(hosts)[hosts[rendezvous.rank]]
    is_one_host = len(slots) == rendezvous.size
    if settings.engine == "shm" and not is_one_host:
        raise errors.UnsupportedError(
            f"the {rendezvous.size} ranks are on {len(set(hosts))} hosts, and the 'shm' engine "
            "serves only one; with no engine named, 'mpi' or 'gloo' joins the hosts"
        )
    if settings.trace and slots[0]:  # The hosts may well share a file system.
        stem, suffix = os.path.splitext(settings.trace)
        settings = settings._replace(trace=f"{stem}.host{hosts[rendezvous.rank]}{suffix}")
    store = rendezvous.store_among(slots)
    engine = connect_on_host(store, slots.index(rendezvous.rank), slots, rendezvous.size, settings)
    if rendezvous.mpi_comm is not None:
        _keep_mpi_world(engine.job, rendezvous.mpi_comm)
    if is_one_host and settings.engine in (None, "shm"):
        if rendezvous.mpi_comm is not None and not mpi_tolerates_losses():
            _abort_mpi_after_failure(engine.job)
        return as_world(engine)
    engine.free()
    return _span(rendezvous, engine.job, everyone, ends_job)


def join_from_host(comm: Communicator, job: Job) -> Communicator:
    with comm:
        rendezvous: Rendezvous = HostRendezvous(comm)
        if job.settings.engine == "mpi":
            rendezvous = MpiRendezvous(start_mpi("the 'mpi' engine needs").COMM_SELF)
        return _span(rendezvous, job, _introduce(rendezvous, job.settings), ends_job=False)


def _introduce(rendezvous: Rendezvous, settings: Settings) -> list[_Introduction]:
    if settings.engine in ("gloo", "nccl"):
        require("torch.distributed", f"the {settings.engine!r} engine needs")
    host = socket.gethostname(), whereabouts(), os.geteuid()
    common = tuple(getattr(settings, name) for name in _COMMON_SETTINGS)
    lack = None
    if settings.engine == "nccl":
        from rankmesh.buffers import cuda

        lack = cuda.find_lack()
    everyone = rendezvous.gather(_Introduction(host, common, settings.timeout is not None, lack))
    _check_common_settings(everyone)
    _check_nothing_lacks(everyone)
    return everyone


def _number_hosts(everyone: Sequence[_Introduction]) -> list[int]:
    numbers: dict[object, int] = {}
    return [numbers.setdefault(each.host, len(numbers)) for each in everyone]


def _ranks_by_value(values: Iterable[object]) -> dict[object, list[int]]:
    """`values` has one for each rank."""
    ranks: dict[object, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(value, []).append(rank)
    return ranks


def _check_common_settings(everyone: Sequence[_Introduction]) -> None:
    for index, name in enumerate(_COMMON_SETTINGS):
        ranks = _ranks_by_value(each.common_settings[index] for each in everyone)
        if len(ranks) > 1:
            rows = [(name_ranks(alike), f"{name}={value!r}") for value, alike in ranks.items()]
            raise errors.MismatchError(f"ranks disagree on a setting\n{table(rows)}")


def _check_nothing_lacks(everyone: Sequence[_Introduction]) -> None:
    ranks = _ranks_by_value(each.lack for each in everyone)
    if rows := [(name_ranks(alike), str(lack)) for lack, alike in ranks.items() if lack]:
        raise errors.UnsupportedError(
            "the 'nccl' engine needs NCCL and a GPU on every rank; 'shm', 'mpi' and 'gloo' do not\n"
            + table(rows)
        )


def _span(
    rendezvous: Rendezvous, job: Job, everyone: Sequence[_Introduction], ends_job: bool
) -> Communicator:
    settings, hosts = job.settings, _number_hosts(everyone)
    gpus = _take_gpu(rendezvous, hosts) if settings.engine == "nccl" else None
    transport = _open_transport(rendezvous, settings, is_one_host=not any(hosts))
    any_timeout = any(each.has_timeout for each in everyone)
    network = Network(transport, job, hosts, any_timeout=any_timeout, ends_job=ends_job)
    identity = digest("world of all hosts")
    if gpus:
        from rankmesh.engines.nccl.engine import NcclEngine

        engine: Engine = NcclEngine(network, range(rendezvous.size), identity, gpus)
    else:
        kind = SpanningEngine if network.is_hierarchical else NetworkEngine
        engine = kind.among(network, range(rendezvous.size), identity)
    network.progress_thread.start()
    return Communicator(engine, identity)


def _take_gpu(rendezvous: Rendezvous, hosts: Sequence[int]) -> "Gpus":
    from rankmesh.buffers import cuda, staging
    from rankmesh.engines.nccl.group import Gpus

    slots = _ranks_by_value(hosts)[hosts[rendezvous.rank]]
    placement = Placement(len(slots), devices_per_node=cuda.count_devices())
    cuda.select_unless_chosen(placement.device(slots.index(rendezvous.rank)))
    device = staging.joined_device = cuda.current_device()
    identities = rendezvous.gather(cuda.identify(device))
    sharers = _ranks_by_value(identities)[identities[rendezvous.rank]]
    if sharers[1:] and sharers[0] == rendezvous.rank:
        warnings.warn(
            f"{name_ranks(sharers)} share {device}, which NCCL refuses: a communicator that has "
            "two of them stages its tensors through host memory",
            RuntimeWarning,
            stacklevel=1,
        )
    gpus = Gpus(rendezvous.torch_store(is_one_host=not any(hosts)), device, identities)
    shutdown.after_leaving.append(lambda _: gpus.close())
    return gpus


def _open_transport(rendezvous: Rendezvous, settings: Settings, is_one_host: bool) -> Transport:
    if rendezvous.mpi_comm is not None and settings.engine in (None, "mpi", "nccl"):
        from rankmesh.engines.network.transports.mpi import MpiTransport

        return MpiTransport(rendezvous.mpi_comm, on_finalize=shutdown.leave_transports)
    from rankmesh.engines.network.transports.gloo import GlooTransport

    store = rendezvous.torch_store(is_one_host)
    return GlooTransport(store, rendezvous.rank, rendezvous.size, is_one_host)


def _keep_mpi_world(job: Job, comm: Any) -> None:
    """For `to_mpi4py`. A copy, since the program may free the original, or use its tags."""
    mpi = import_module("mpi4py.MPI")
    if mpi.get_vendor()[0] == "rankmesh":  # The adapter stands in for it.
        return
    copy = comm.Dup()

    def free() -> None:  # The collector may run in any thread.
        if not mpi.Is_finalized() and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            copy.Free()

    mpi_worlds[job] = lambda: copy
    weakref.finalize(job, free).atexit = False


def _abort_mpi_after_failure(job: Job) -> None:
    """A rank that has failed would otherwise wait in MPI_Finalize for as long as the others run."""
    segment = job.segment

    def abort_if_others_go_on(has_failed: bool) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        slots = [segment.slot(slot) for slot in range(segment.slot_count)]
        while has_failed and any(slot.state is SlotState.running for slot in slots):
            if time.monotonic() > deadline:
                import_module("mpi4py.run").set_abort_status(1)
                return
            time.sleep(0.01)

    shutdown.after_leaving.append(abort_if_others_go_on)
