"""The engines that the tests in comm/ run on, and how their ranks are started."""

from typing import NamedTuple

INTERLEAVED = "ABAABBAB"
BLOCKED = "AABBBCCC"


class Configuration(NamedTuple):
    name: str
    engine: str  # What `comm.engine` must say of a communicator that spans all its hosts.
    launcher: str
    hosts: str = "A" * 8  # The host that each rank of the world plays.

    @property
    def is_hierarchical(self):
        return self.engine.startswith("shm+")

    def engine_among(self, world_ranks):
        is_on_one_host = len({self.hosts[rank] for rank in world_ranks}) == 1
        return "shm" if self.is_hierarchical and is_on_one_host else self.engine


SHM = Configuration("shm", "shm", "rankmesh")
CONFIGURATIONS = [
    SHM,
    Configuration("mpi", "mpi", "mpiexec"),
    Configuration("gloo", "gloo", "torchrun"),
    Configuration("shm+mpi", "shm+mpi", "mpiexec", INTERLEAVED),
    Configuration("shm+gloo", "shm+gloo", "torchrun", INTERLEAVED),
    Configuration("shm+mpi-blocked", "shm+mpi", "mpiexec", BLOCKED),
    Configuration("shm+gloo-blocked", "shm+gloo", "torchrun", BLOCKED),
]
