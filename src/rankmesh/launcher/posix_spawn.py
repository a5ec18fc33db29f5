"""Starting a process that leads its own group. The caller waits for it by its id."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from typing import Any


def start_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    streams: Sequence[int],
    pass_fds: Sequence[int],
    directory: str | None = None,
    leads_session: bool = False,
) -> int:
    """It inherits `streams` as its standard ones, `pass_fds` as they are, and no others.

    All of those must be above 2.
    """
    if directory is None:  # Python's posix_spawn has no action for that.
        # A Python that was built for an old glibc, as conda's is, has none for a session either.
        with contextlib.suppress(NotImplementedError):
            return _spawn(command, environment, streams, pass_fds, leads_session)
    return _fork_and_execute(command, environment, streams, pass_fds, directory, leads_session)


def _spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    streams: Sequence[int],
    pass_fds: Sequence[int],
    leads_session: bool,
) -> int:
    actions: list[tuple[int, ...]] = []
    for fd in pass_fds:  # By way of 0, since before glibc 2.29 dup2(fd, fd) kept FD_CLOEXEC.
        actions += [(os.POSIX_SPAWN_DUP2, fd, 0), (os.POSIX_SPAWN_DUP2, 0, fd)]
    actions += [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)]
    actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in _inheritable() - {0, 1, 2, *pass_fds}]
    leading: dict[str, Any] = {"setsid": True} if leads_session else {"setpgroup": 0}
    return os.posix_spawnp(
        command[0],
        list(command),
        environment,
        file_actions=actions,
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Which Python ignores.
        **leading,
    )


def _inheritable() -> set[int]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if os.get_inheritable(fd) and fd < os.sysconf("SC_OPEN_MAX"):  # Or it is refused.
                found.add(fd)
    return found


def _fork_and_execute(
    command: Sequence[str],
    environment: Mapping[str, str],
    streams: Sequence[int],
    pass_fds: Sequence[int],
    directory: str | None,
    leads_session: bool,
) -> int:
    import subprocess  # It takes 7 ms, with the modules that it needs.

    stdin, stdout, stderr = streams
    process = subprocess.Popen(
        command,
        env=environment,
        cwd=directory,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        start_new_session=leads_session,
        process_group=None if leads_session else 0,
    )
    process.returncode = 0  # Or the object would wait for the process when it is dropped.
    return process.pid
