"""What to say when a job meets one of the system's limits."""

import resource

FILES_PER_RANK = 4  # In its launcher.
_THREADS_PER_RANK = 3
_LAUNCHER_THREADS = 4
_FILES_WHILE_STARTING = 8


def too_many_files(ranks: int, started: int) -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = limit + FILES_PER_RANK * (ranks - started) + _FILES_WHILE_STARTING
    return f"the limit on open files (ulimit -n) is {limit}, and {ranks} ranks need {needed}"


def too_many_threads(ranks: int) -> str:
    """The kernel does not say which limit it was."""
    needed = _THREADS_PER_RANK * ranks + _LAUNCHER_THREADS
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    space, _ = resource.getrlimit(resource.RLIMIT_AS)
    others = "a container's pids.max"
    if space != resource.RLIM_INFINITY:
        others += f", or the address space of {space >> 20} MiB (ulimit -v),"
    return (
        "the limit on this user's processes and threads (ulimit -u) is "
        f"{'unlimited' if limit == resource.RLIM_INFINITY else limit}, and {ranks} ranks need at "
        f"least {needed} beside the user's others; {others} can also be the cause"
    )
