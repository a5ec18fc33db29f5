"""Passing the job's shared file to the processes of one host, when someone else started them.

Rank 0 makes the shared file, and puts the name of an abstract Unix socket in the store. The others
connect to it and say who they are. Once all have, each gets the descriptor and claims its slot.
"""

import contextlib
import json
import math
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Sequence

from rankmesh import errors
from rankmesh._native import Segment, SlotState
from rankmesh.bootstrap import cores
from rankmesh.bootstrap.attach import claim_slot
from rankmesh.bootstrap.commands import MAX_RANKS
from rankmesh.bootstrap.stores import DirectoryStore, Store, look_up
from rankmesh.bootstrap.topology import Topology
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.settings import Settings

_KEY = "rankmesh-address"
# An address that nobody answers is usually an earlier job's, about to be replaced.
_FOREIGN_ADDRESS_SECONDS = 10.0
_MOST_BYTES = 2**16
_LOOK_FOR_RIVAL_SECONDS = 0.25

Attach = Callable[[int], ShmEngine]  # Takes this rank's slot in the shared file of that descriptor.


def connect_on_host(
    store: Store, rank: int, slots: Sequence[int], world_size: int, settings: Settings
) -> ShmEngine:
    """Among the ranks of the world that are on this host. `rank` counts among those."""
    deadline = time.monotonic() + (settings.timeout or math.inf)

    def attach(fd: int) -> ShmEngine:
        return claim_slot(fd, slots[rank], slots, settings)

    if rank == 0:
        return _serve(store, slots, world_size, attach, deadline)
    return _join_as_client(store, rank, len(slots), attach, deadline)


def _seconds_until(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 1e-3)


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def whereabouts() -> bytes:
    """Abstract sockets belong to one network namespace of one running kernel."""
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().strip() + os.readlink(b"/proc/self/ns/net")


def _lost(rank: int) -> errors.PeerError:
    return errors.PeerError(f"rank {rank} ended while connecting", rank, "ended while connecting")


def _repeated(rank: int) -> errors.MismatchError:
    return errors.MismatchError(
        f"two processes connect as rank {rank}; a store serves one group of processes at a time"
    )


def _try_connect(address: bytes) -> socket.socket | None:
    """A connection, if anybody listens there. What a killed job has left may be anything."""
    host = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    name = address.partition(b" ")[0]
    if name.startswith(b"rankmesh-") and host.connect_ex(b"\0" + name) == 0:
        return host
    host.close()
    return None


def _introduce(host: socket.socket, rank: int, size: int) -> None:
    host.send(json.dumps([rank, size, list(os.sched_getaffinity(0))]).encode())


def _accept_clients(
    listener: socket.socket,
    size: int,
    clients: dict[int, socket.socket],
    deadline: float,
    when_idle: Callable[[], None],
) -> dict[int, set[int]]:
    """Returns the CPUs that each rank may use."""
    cpus = {0: os.sched_getaffinity(0)}
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing := sorted(set(range(1, size)) - clients.keys()):
            if time.monotonic() >= deadline:
                raise errors.TimeoutError(
                    f"connect timed out waiting for {name_ranks(missing)}", missing
                )
            if not (events := selector.select(_LOOK_FOR_RIVAL_SECONDS)):
                when_idle()
            for key, _ in events:
                if key.data is not None:
                    raise _lost(key.data)
                client = listener.accept()[0]
                if not _is_same_user(client) or not (introduction := client.recv(_MOST_BYTES)):
                    client.close()
                    continue
                rank, claimed_size, own_cpus = json.loads(introduction)
                is_repeat = rank == 0 or rank in clients
                clients[-1 if is_repeat else rank] = client
                if is_repeat:
                    raise _repeated(rank)
                if claimed_size != size:
                    raise errors.MismatchError(
                        f"rank {rank} connects with size {claimed_size}, and rank 0 with {size}"
                    )
                selector.register(client, selectors.EVENT_READ, rank)
                cpus[rank] = set(own_cpus)
    return cpus


def _serve(
    store: Store, slots: Sequence[int], world_size: int, attach: Attach, deadline: float
) -> ShmEngine:
    size = len(slots)
    clients: dict[int, socket.socket] = {}
    name = f"rankmesh-{os.urandom(16).hex()}".encode()
    address = name + b" " + whereabouts()

    def look_for_rival() -> None:
        if (listed := look_up(store, _KEY)) and listed != address:
            if rival := _try_connect(listed):
                with rival, contextlib.suppress(OSError):
                    _introduce(rival, 0, size)
            raise _repeated(0)
        if not listed:
            store.set(_KEY, address)

    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(b"\0" + name)
            listener.listen(MAX_RANKS)
            try:
                store.set(_KEY, address)
                cpus = _accept_clients(listener, size, clients, deadline, look_for_rival)
            finally:
                if isinstance(store, DirectoryStore):
                    store.delete(_KEY)
        all_cpus = set[int]().union(*cpus.values())
        segment = Segment(world_size, cores.usable_cores(all_cpus))
        Topology(all_cpus).record_places(segment, {slots[rank]: own for rank, own in cpus.items()})
        for slot in set(range(world_size)).difference(slots):
            segment.mark_elsewhere(slot)
        engine = attach(segment.fd)
        for client in clients.values():
            with contextlib.suppress(OSError):
                socket.send_fds(client, [b"{}"], [segment.fd])
        # A client hangs up when it has taken its slot, or when it dies; nobody else would notice.
        for rank, client in clients.items():
            with contextlib.suppress(ConnectionResetError):
                client.recv(1)
            if segment.slot(slot := slots[rank]).state is SlotState.empty:
                notes.record_ending(segment, slot, SlotState.failed, {"cause": _lost(slot).cause})
        return engine
    except errors.Error as error:
        refusal = {"error": type(error).__name__, "text": str(error), "details": vars(error)}
        for client in clients.values():
            with contextlib.suppress(OSError):
                client.send(json.dumps(refusal).encode())
        raise
    finally:
        for client in clients.values():
            client.close()


def _connect_to_rank_0(store: Store, deadline: float) -> socket.socket:
    started = time.monotonic()
    while True:
        address = look_up(store, _KEY)
        if host := _try_connect(address):
            return host
        now = time.monotonic()
        is_foreign = address.startswith(b"rankmesh-") and not address.endswith(whereabouts())
        if is_foreign and now - started > _FOREIGN_ADDRESS_SECONDS:
            raise errors.UnsupportedError(
                "rank 0 is on another host or in another network namespace, "
                "and connect serves only one host: use mpiexec or torchrun"
            )
        if now > deadline:
            raise errors.TimeoutError("connect timed out waiting for rank 0", [0])
        time.sleep(0.01)


def _join_as_client(
    store: Store, rank: int, size: int, attach: Attach, deadline: float
) -> ShmEngine:
    with _connect_to_rank_0(store, deadline) as host:
        if not _is_same_user(host):
            raise errors.Error("rank 0 belongs to another user, and a job has only one")
        try:
            _introduce(host, rank, size)
            # Rank 0 knows who is missing, so its timeout gets a head start.
            host.settimeout(_seconds_until(max(deadline, time.monotonic()) + 1))
            reply, fds, _, _ = socket.recv_fds(host, _MOST_BYTES, 1)
        except TimeoutError:
            raise errors.TimeoutError("connect timed out waiting for the other ranks") from None
        except ConnectionError:
            raise _lost(0) from None
        if not fds:
            if not reply:
                raise _lost(0)
            refusal = json.loads(reply)
            raise getattr(errors, refusal["error"])(refusal["text"], **refusal["details"])
        try:
            return attach(fds[0])
        finally:
            os.close(fds[0])
