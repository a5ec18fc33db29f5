"""Forming a job out of processes that someone else started.

Rank 0 makes the shared file, and puts the name of an abstract Unix socket in the store. The others
dial it and say who they are. Once all have, each gets the file's descriptor and takes its seat.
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
from typing import Any

from rankmesh import errors
from rankmesh._native import SeatState, Segment
from rankmesh.comm.arguments import rank_in
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.wording import name_ranks
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.runtime import cores
from rankmesh.runtime.recipes import MAX_RANKS, check_rank_count
from rankmesh.runtime.seating import check_engine, on_named_engine, take_seat
from rankmesh.runtime.stores import DirectoryStore, Store, look_up
from rankmesh.settings import Settings, resolve

_KEY = "rankmesh-address"
# An address that nobody answers is usually an earlier job's, about to be replaced.
_PATIENCE_WITH_FOREIGN_ADDRESS = 10.0
_MOST_BYTES = 2**16
_LOOK_FOR_RIVAL_SECONDS = 0.25

Sit = Callable[[int], ShmEngine]  # Takes this rank's seat in the shared file of that descriptor.


def connect(
    store: Store | str | os.PathLike[str], rank: int, size: int, **settings: Any
) -> Communicator:
    """Collective: a communicator among `size` processes of one host and one user.

    `store` has `set` and a blocking `get`, as torch's stores do, or is a directory. It serves one
    group of processes at a time.
    """
    size = check_rank_count(size, "size")
    rank, resolved = rank_in(size, rank, "rank"), resolve(settings)
    check_engine(resolved, size)
    if isinstance(store, str | os.PathLike):
        store = DirectoryStore(store)
    elif not (hasattr(store, "set") and hasattr(store, "get")):
        raise TypeError(f"store must be a directory or have `set` and `get`, and is {store!r}")
    return on_named_engine(connect_on_host(store, rank, range(size), size, resolved))


def connect_on_host(
    store: Store, rank: int, seats: Sequence[int], world_size: int, settings: Settings
) -> ShmEngine:
    """Among the ranks of the world that are on this host. `rank` counts among those."""
    deadline = time.monotonic() + (settings.timeout or math.inf)

    def sit(fd: int) -> ShmEngine:
        return take_seat(fd, seats[rank], seats, settings)

    if rank == 0:
        return _host(store, seats, world_size, sit, deadline)
    return _visit(store, rank, len(seats), sit, deadline)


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


def _knock(address: bytes) -> socket.socket | None:
    """A connection, if anybody listens there. What a killed job has left may be anything."""
    host = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    name = address.partition(b" ")[0]
    if name.startswith(b"rankmesh-") and host.connect_ex(b"\0" + name) == 0:
        return host
    host.close()
    return None


def _greet(host: socket.socket, rank: int, size: int) -> None:
    host.send(json.dumps([rank, size, list(os.sched_getaffinity(0))]).encode())


def _gather_guests(
    listener: socket.socket,
    size: int,
    guests: dict[int, socket.socket],
    deadline: float,
    when_idle: Callable[[], None],
) -> set[int]:
    """Returns the processors that any of them may use."""
    cpus = os.sched_getaffinity(0)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing := sorted(set(range(1, size)) - guests.keys()):
            if time.monotonic() >= deadline:
                raise errors.TimeoutError(
                    f"connect timed out waiting for {name_ranks(missing)}", missing
                )
            if not (events := selector.select(_LOOK_FOR_RIVAL_SECONDS)):
                when_idle()
            for key, _ in events:
                if key.data is not None:
                    raise _lost(key.data)
                guest = listener.accept()[0]
                if not _is_same_user(guest) or not (greeting := guest.recv(_MOST_BYTES)):
                    guest.close()
                    continue
                rank, claimed_size, own_cpus = json.loads(greeting)
                is_repeat = rank == 0 or rank in guests
                guests[-1 if is_repeat else rank] = guest
                if is_repeat:
                    raise _repeated(rank)
                if claimed_size != size:
                    raise errors.MismatchError(
                        f"rank {rank} connects with size {claimed_size}, and rank 0 with {size}"
                    )
                selector.register(guest, selectors.EVENT_READ, rank)
                cpus.update(own_cpus)
    return cpus


def _host(
    store: Store, seats: Sequence[int], world_size: int, sit: Sit, deadline: float
) -> ShmEngine:
    size = len(seats)
    guests: dict[int, socket.socket] = {}
    name = f"rankmesh-{os.urandom(16).hex()}".encode()
    address = name + b" " + whereabouts()

    def look_for_rival() -> None:
        if (listed := look_up(store, _KEY)) and listed != address:
            if rival := _knock(listed):
                with rival, contextlib.suppress(OSError):
                    _greet(rival, 0, size)
            raise _repeated(0)
        if not listed:
            store.set(_KEY, address)

    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(b"\0" + name)
            listener.listen(MAX_RANKS)
            try:
                store.set(_KEY, address)
                cpus = _gather_guests(listener, size, guests, deadline, look_for_rival)
            finally:
                if isinstance(store, DirectoryStore):
                    store.delete(_KEY)
        segment = Segment(world_size, cores.usable_cores(cpus))
        for seat in set(range(world_size)).difference(seats):
            segment.mark_elsewhere(seat)
        engine = sit(segment.fd)
        for guest in guests.values():
            with contextlib.suppress(OSError):
                socket.send_fds(guest, [b"{}"], [segment.fd])
        # A guest hangs up when it has taken its seat, or when it dies; nobody else would notice.
        for rank, guest in guests.items():
            with contextlib.suppress(ConnectionResetError):
                guest.recv(1)
            if segment.seat(seat := seats[rank]).state is SeatState.empty:
                notes.record_ending(segment, seat, SeatState.failed, {"cause": _lost(seat).cause})
        return engine
    except errors.Error as error:
        refusal = {"error": type(error).__name__, "text": str(error), "details": vars(error)}
        for guest in guests.values():
            with contextlib.suppress(OSError):
                guest.send(json.dumps(refusal).encode())
        raise
    finally:
        for guest in guests.values():
            guest.close()


def _dial(store: Store, deadline: float) -> socket.socket:
    started = time.monotonic()
    while True:
        address = look_up(store, _KEY)
        if host := _knock(address):
            return host
        now = time.monotonic()
        is_foreign = address.startswith(b"rankmesh-") and not address.endswith(whereabouts())
        if is_foreign and now - started > _PATIENCE_WITH_FOREIGN_ADDRESS:
            raise errors.UnsupportedError(
                "rank 0 is on another host or in another network namespace, "
                "and connect serves only one host: use mpiexec or torchrun"
            )
        if now > deadline:
            raise errors.TimeoutError("connect timed out waiting for rank 0", [0])
        time.sleep(0.01)


def _visit(store: Store, rank: int, size: int, sit: Sit, deadline: float) -> ShmEngine:
    with _dial(store, deadline) as host:
        if not _is_same_user(host):
            raise errors.Error("rank 0 belongs to another user, and a job has only one")
        try:
            _greet(host, rank, size)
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
            return sit(fds[0])
        finally:
            os.close(fds[0])
