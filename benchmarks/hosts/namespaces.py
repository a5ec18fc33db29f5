"""Making the two hosts, running commands on them, and the link between them."""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from .job import Job
from .launchers import OPENMPI_HOME, Launchers, Unavailable

NAMES = ("hostA", "hostB")
ADDRESSES = ("192.0.2.1", "192.0.2.2")
LINK = "link0"
_SSH = "/run/ssh"
_TMPDIR = "/run/tmp"  # One path to two directories, because mpiexec hands its environment on.
_ADMIN_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"

# The first process of the namespaces, in the first host's network. It ends when its input does.
_INIT = f"""
mount -t tmpfs none /run
mkdir {_TMPDIR}
cat > {_SSH} <<'END'
#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
PATH=$PATH:/usr/sbin:/sbin exec ip netns exec "$1" unshare --uts sh -ec '
    hostname "$0"
    mount --bind "/run/$0/shm" /dev/shm
    mount --bind "/run/$0/tmp" {_TMPDIR}
    TMPDIR={_TMPDIR} exec sh -c "$*"' "$@"
END
chmod +x {_SSH}
echo 127.0.0.1 localhost > /run/hosts
mount --bind /run/hosts /etc/hosts
ip netns attach {NAMES[0]} $$
ip netns add {NAMES[1]}
ip link add name {LINK} type veth peer name {LINK} netns {NAMES[1]}
configure() {{
    mkdir -p /run/$1/shm /run/$1/tmp
    # torch's store looks its clients up in the second form.
    printf '%s %s\\n' $2 $1 ::ffff:$2 $1-mapped >> /run/hosts
    ip -n $1 link set lo up
    # Without an IPv6 address an idle link is silent.
    ip -n $1 link set {LINK} addrgenmode none || true
    ip -n $1 address add $2/24 dev {LINK}
    ip -n $1 link set {LINK} up
}}
configure {NAMES[0]} {ADDRESSES[0]}
configure {NAMES[1]} {ADDRESSES[1]}
# MPICH fails to start on a link that is still coming up.
for host in {" ".join(NAMES)}; do
    timeout 10 sh -c "until ip -n $host link show {LINK} | grep -q 'state UP'; do sleep 0.02; done"
done
# In a child, so that this shell reaps orphans while it waits.
(echo ready; read -r _) || true
"""


class Traffic(NamedTuple):
    """Bytes that a host has put on the link and taken from it, headers included."""

    sent: int
    received: int

    @property
    def total(self) -> int:
        return self.sent + self.received

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(self.sent - earlier.sent, self.received - earlier.received)


def traffic(pid: int | str = "self") -> Traffic:
    """The counters of the host that a process is on. A rank may call this for its own."""
    counters = Path(f"/proc/{pid}/net/dev").read_text().partition(f"{LINK}:")[2].split()
    return Traffic(sent=int(counters[8]), received=int(counters[0]))


class Hosts:
    """The two hosts. Closing them, or leaving their `with` block, kills all that runs there."""

    def __init__(self, openmpi_home: Path = OPENMPI_HOME) -> None:
        self._launchers = Launchers(_SSH, openmpi_home)
        self._as_root = os.geteuid() == 0
        self._jobs: list[Job] = []
        unshare = ["unshare", *["--map-root-user"] * (not self._as_root), "--net", "--mount"]
        try:
            self._holder = subprocess.Popen(
                [*unshare, "--pid", "--mount-proc", "--kill-child", "sh", "-ec", _INIT],
                env={"PATH": _ADMIN_PATH},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise Unavailable("two hosts need the program unshare") from None
        assert self._holder.stdout is not None
        if self._holder.stdout.readline() != "ready\n":
            raise Unavailable(f"cannot make two hosts: {self._holder.communicate()[1].strip()}")
        self._own_pids = set(self._all_processes())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._holder.returncode is None:
            self._holder.communicate("\n")
        for job in self._jobs:
            job.close()

    def start(
        self,
        launcher: str,
        ranks: Sequence[int],
        arguments: Sequence[str | Path],
        *,
        env: Mapping[str, str] = os.environ,
        cwd: str | Path = ".",
        capture: bool = True,
    ) -> Job:
        """Runs `python ARGUMENTS` with so many ranks on each host, numbered host by host.

        `env` is the whole environment. With a single count, the second host stays idle.
        """
        if not 1 <= len(ranks) <= len(NAMES) or min(ranks) < 1:
            raise ValueError(f"ranks must be one or two positive counts, not {ranks}")
        variables, commands = self._launchers.plan(launcher, dict(zip(NAMES, ranks, strict=False)))
        program = [sys.executable, *map(str, arguments)]
        directory = ["env", "--chdir", os.path.abspath(cwd)]
        entered = [
            self._on(host, [*directory, *command, *program]) for host, command in commands.items()
        ]
        self._jobs.append(Job(entered, {"OMP_NUM_THREADS": "1", **variables, **env}, capture))
        return self._jobs[-1]

    def traffic(self) -> Traffic:
        """As the first host counts it."""
        return traffic(self._holder.pid)

    def processes(self) -> list[str]:
        """The command lines of whatever has been started on either host and still runs."""
        return [line for pid, line in self._all_processes().items() if pid not in self._own_pids]

    def send_signal(self, name: str, pid: int) -> None:
        """`pid` is as the process itself knows it. Outside the hosts it means another process."""
        self._configure(NAMES[0], f"sh -c 'kill -{name} {pid:d}'")

    def cut(self) -> None:
        """From now on packets vanish, and no sender is told."""
        # Taking the link down or dropping in its queue would report an error to the sender's TCP.
        nobody = "02:00:00:00:00:00"
        for host, peer in zip(NAMES, reversed(ADDRESSES), strict=True):
            self._configure(host, f"ip neighbour replace {peer} lladdr {nobody} dev {LINK}")

    def limit(self, rate: str) -> None:
        """Holds each direction to a rate in tc's words, such as "1gbit"."""
        # The queue is longer than TCP's windows, so that nothing is dropped and sent twice.
        bucket = f"tbf rate {shlex.quote(rate)} burst 256kb limit 64mb"
        for host in NAMES:
            self._configure(host, f"tc qdisc replace dev {LINK} root {bucket}")

    def _on(self, host: str, command: Sequence[str]) -> list[str]:
        pid = self._holder.pid
        return [
            *("nsenter", f"--target={pid}", "--mount", f"--pid=/proc/{pid}/ns/pid_for_children"),
            *(() if self._as_root else ("--user", "--preserve-credentials")),
            *(_SSH, host, f"exec {shlex.join(command)}"),
        ]

    def _configure(self, host: str, command: str) -> None:
        done = subprocess.run(self._on(host, shlex.split(command)), capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{command}: {done.stderr.strip()}")

    def _all_processes(self) -> dict[str, str]:
        found = {}
        for process in Path(f"/proc/{self._holder.pid}/root/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if words := (process / "cmdline").read_bytes():  # A zombie has none.
                    found[process.name] = words.replace(b"\0", b" ").decode(errors="replace")
        return found


def parse_ranks(text: str) -> tuple[int, ...]:
    """The counts in "3+1"."""
    counts = text.split("+")
    if len(counts) > len(NAMES) or not all(each.strip().isdigit() and int(each) for each in counts):
        raise ValueError(f"{text!r} is not a count of ranks for each host, such as 3+1")
    return tuple(map(int, counts))
