"""What the shared-memory engine makes of this host, and which algorithm it takes for each case."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import rankmesh as rm
from rankmesh._native import Algorithm, Kind, Op
from rankmesh.bootstrap.cores import usable_cores
from rankmesh.bootstrap.topology import Topology
from rankmesh.buffers.buffer import buffer_of
from rankmesh.cli.benchmark.cases import Case
from rankmesh.cli.benchmark.loop import buffers
from rankmesh.diagnostics.calls import REDUCTIONS, Call
from rankmesh.engines.shm.engine import ShmEngine


class Choices(NamedTuple):
    host: dict[str, Any]
    algorithms: dict[Case, str]

    def describe(self) -> str:
        host = self.host
        levels = host["arrival_tree_levels"]
        return (
            "NUMA nodes: {numa_nodes}. Last-level caches: {caches}. Cores: {cores}. "
            "CPUs: {cpus}, of which {usable_cpus} may be kept busy.\n".format(**host)
            + f"Ranks arrive {f'through a tree of depth {levels}' if levels else 'directly'}. "
            f"Copies through the kernel are {'on' if host['single_copy'] else 'off or denied'}."
        )


def find_choices(ranks: int, cases: Sequence[Case]) -> Choices:
    cpus = os.sched_getaffinity(0)
    host = dict(zip(("numa_nodes", "caches", "cores"), Topology(cpus).count(), strict=True))
    host |= {"cpus": len(cpus), "usable_cpus": usable_cores(cpus)}
    found, algorithms = rm.launch(_ask, ranks, args=(cases,), engine="shm")[0]
    return Choices(host | found, algorithms)


def _ask(comm: rm.Communicator, cases: Sequence[Case]) -> tuple[dict[str, Any], dict[Case, str]]:
    engine = comm._engine
    assert isinstance(engine, ShmEngine)
    levels = comm.all_reduce(len(engine.team.arrival_path), op="max")
    can_read = engine.job.process.can_read((comm.rank + 1) % comm.size)
    has_single_copy = comm.all_reduce(can_read, op="min")

    def choose(op: str, nbytes: int) -> str:
        if op == "ping_pong":
            algorithm = engine.team.choose_message_algorithm(nbytes)
        else:
            kind, x = Kind[op], buffer_of(buffers(op, nbytes, comm.size)[0])
            call = Call(kind, x=x, op=Op.sum if kind in REDUCTIONS else Op.none)
            algorithm = engine.team.choose_algorithm(call)
        if algorithm is Algorithm.single_copy and not has_single_copy:
            return Algorithm.staged.name
        return "" if algorithm is Algorithm.automatic else algorithm.name

    found = {"arrival_tree_levels": levels, "single_copy": bool(has_single_copy)}
    return found, {case: choose(*case) for case in cases if comm.rank == 0}
