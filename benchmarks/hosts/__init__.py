"""Two hosts on one machine, joined by a link that can be counted, slowed and cut.

    python -m benchmarks.hosts --launcher torchrun --ranks 3+1 examples/digits.py

    with Hosts() as hosts:
        outcome = hosts.start("mpich", (2, 2), ["examples/digits.py"]).wait(60)
        print(outcome.codes, outcome.stdout, hosts.traffic())

Each host has its own name, network, /dev/shm and TMPDIR. They share the other files, the boot id
and one set of process ids. All of it lives in namespaces that end, with every process in them, when
the process that made them does. This needs iproute2, and either root or user namespaces.
"""

from .launchers import Unavailable
from .namespaces import NAMES, Hosts, parse_ranks, traffic

__all__ = ["NAMES", "Hosts", "Unavailable", "parse_ranks", "traffic"]
