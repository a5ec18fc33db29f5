"""How many cores a job may use, and how many threads each of its ranks."""

import math
import os
from itertools import accumulate

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def read_text(path: str) -> str:
    """Paths are strings here, since importing pathlib would add 4 ms to every job's start."""
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _enclosing(mount: str, own: str) -> set[str]:
    """The directories that may be the group at the path `own`, or above it.

    A container may have mounted any group on that path as its root.
    """
    names = list(filter(None, own.split("/")))
    tails = (names[start:] for start in range(len(names) + 1))
    found = next((t for t in tails if os.path.isdir(os.path.join(mount, *t))), [])
    return set(accumulate(found or names, os.path.join, initial=mount))


def _v1_limit(group: str) -> str:
    return " ".join(read_text(f"{group}/cpu.cfs_{name}_us") for name in ("quota", "period"))


def cpu_quota(root: str | os.PathLike[str] = "/") -> float:
    """How many cores' worth of time the tightest enclosing cgroup allows."""
    cgroups = os.path.join(root, "sys/fs/cgroup")
    limits = []
    for line in read_text(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers:
            limits += [read_text(f"{group}/cpu.max") for group in _enclosing(cgroups, own)]
        elif "cpu" in controllers.split(","):  # Version 1, whose mount has either name.
            mounts = {f"{cgroups}/cpu", f"{cgroups}/{controllers}"}
            limits += [_v1_limit(group) for mount in mounts for group in _enclosing(mount, own)]
    limits.append(_v1_limit(f"{cgroups}/cpu"))
    pairs = [limit.split() for limit in limits]
    return min(
        (int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()),
        default=math.inf,
    )


def usable_cores(cpus: set[int]) -> int:
    return max(int(min(len(cpus), cpu_quota())), 1)


def thread_limits(cores: int, ranks: int) -> dict[str, str]:
    """The BLAS libraries fall back on OpenMP's variable, so a user who sets that has set all."""
    if os.environ.get(_THREAD_VARIABLES[0]):
        return {}
    return {
        name: str(max(cores // ranks, 1)) for name in _THREAD_VARIABLES if not os.environ.get(name)
    }
