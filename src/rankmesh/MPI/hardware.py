"""The parts of the hardware to which a process is bound, and splitting ranks by them."""

import os
from collections.abc import Sequence

from rankmesh._native import Kind
from rankmesh.bootstrap.cores import read_text
from rankmesh.bootstrap.topology import Topology
from rankmesh.bootstrap.world import world
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.calls import Purpose
from rankmesh.MPI import constants as c
from rankmesh.MPI.info import Info

__all__ = ["Get_hw_resource_info"]

_KEY, _SCHEME = "mpi_hw_resource_type", "hwloc://"
_LEVELS = ("Machine", "Package", "NUMANode", "L3Cache", "Core", "PU")  # As hwloc names them.
_DEPTHS = {name.lower(): depth for depth, name in enumerate(_LEVELS)}
_DEPTHS |= {"mpi_shared_memory": 0, "node": 0, "socket": 1, "numa": 2, "hwthread": 5}

# At each level, the part that has all of a process's CPUs, if one has.
Place = Sequence[int | None]


def _package_of(cpu: int) -> int:
    return int(read_text(f"/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id") or 0)


def _find_place() -> Place:
    locations = Topology(os.sched_getaffinity(0)).locations
    levels = zip(*((0, _package_of(cpu), *at, cpu) for cpu, at in locations.items()), strict=True)
    return [parts[0] if len(set(parts)) == 1 else None for parts in levels]


def Get_hw_resource_info() -> Info:
    """For each kind of part, whether this process is bound to a single one."""
    parts = zip(_LEVELS, _find_place(), strict=True)
    return Info.Create({_SCHEME + name: "false" if at is None else "true" for name, at in parts})


def _guided_part(comm: Communicator, host: int, split_type: int, info: Info) -> object:
    if split_type == c.COMM_TYPE_SHARED:
        return host
    if split_type == c.COMM_TYPE_RESOURCE_GUIDED and (name := info.get("mpi_pset_name")):
        first_of_world = world().group[0]  # Spawned processes have a world of their own.
        return {"mpi://WORLD": (name, first_of_world), "mpi://SELF": (name, comm.rank)}.get(name)
    if split_type not in (c.COMM_TYPE_HW_GUIDED, c.COMM_TYPE_RESOURCE_GUIDED):
        return None
    depth = _DEPTHS.get((info.get(_KEY) or "").lower().removeprefix(_SCHEME))
    part = None if depth is None else _find_place()[depth]
    return None if part is None else (host, part)


def _unguided_parts(places: Sequence[tuple[int, Place] | None]) -> tuple[str, list[object]]:
    """The largest kind of part that tells the ranks apart, and each rank's part of that kind."""
    for depth, name in enumerate(_LEVELS):
        parts: list[object] = [
            None if not each or each[1][depth] is None else (each[0], each[1][depth])
            for each in places
        ]
        if len({part for part, each in zip(parts, places, strict=True) if each}) > 1:
            return name, parts
    return "", [None] * len(places)


def color_by_type(comm: Communicator, split_type: int, info: Info) -> int:
    """Collective, since a rank that passes UNDEFINED cannot know what the others ask for."""
    with comm._refusing(Kind.all_gather, Purpose.split):
        host = min(comm._engine.ranks_on_host())
        place = (host, _find_place()) if split_type == c.COMM_TYPE_HW_UNGUIDED else None
        wish = _guided_part(comm, host, split_type, info), place
    wishes, _ = comm._exchange(Purpose.split, wish)
    parts = [part for part, _ in wishes]
    if place:
        name, parts = _unguided_parts([place for _, place in wishes])
        if info and parts[comm.rank] is not None:
            info.Set(_KEY, _SCHEME + name)
    return c.UNDEFINED if parts[comm.rank] is None else parts.index(parts[comm.rank])
