"""Starting a world's processes, passing on their output, and making sure that they all end.

What the launcher imports delays every job, so what only a failure, a spawn or a trace needs is
imported then.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import selectors
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence

from rankmesh._native import Segment, SlotState
from rankmesh.bootstrap import cores, debugger
from rankmesh.bootstrap.commands import SpawnSpec, is_rank_command
from rankmesh.bootstrap.launch_info import VARIABLE, LaunchInfo
from rankmesh.bootstrap.topology import Topology
from rankmesh.bootstrap.torch_variables import RESTART_VARIABLES, torch_variables
from rankmesh.diagnostics import limits
from rankmesh.diagnostics.wording import printable
from rankmesh.launcher.input import Input
from rankmesh.launcher.output import PAUSE, OutputForwarder, Screen
from rankmesh.launcher.posix_spawn import start_process

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from typing import IO, Any

    from rankmesh.engines.shm.notes import Ending
    from rankmesh.launcher.outlet import Outlet


def _kill_on_close(reader: int, group: int) -> None:
    """Has the kernel kill the process group as soon as the pipe's other end closes.

    Only the launcher holds that end, so however it dies, its ranks and their children go with it.
    """
    fcntl.fcntl(reader, fcntl.F_SETOWN, -group)
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)


def _fill_standard_descriptors() -> None:
    """If one is closed, the job's own file would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _allow_descriptors(ranks: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 256 + (needed := limits.FILES_PER_RANK * ranks):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + needed + 16, hard), hard))


@contextlib.contextmanager
def naming_limits(ranks: int, started: int) -> Iterator[None]:
    """Around what starts a rank, so that an error says which limit to raise, and how far."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise OSError(error.errno, limits.too_many_files(ranks, started)) from None
        if error.errno == errno.EAGAIN:
            raise OSError(error.errno, limits.too_many_threads(ranks)) from None
        raise


def _describe_exit(status: os.waitid_result) -> Ending:
    number = status.si_status
    if status.si_code == os.CLD_EXITED:
        return {"cause": f"exited with code {number}", "code": number}
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return {"cause": f"was killed by {name}", "code": 128 + number}


class ProcessSet:
    """Each rank leads a process group, which is how signals reach its children too."""

    def __init__(
        self, size: int, *, label: bool = False, bind: bool = True, segment: Segment | None = None
    ) -> None:
        """With a `segment`, it has no world of its own, and only starts spawned ones."""
        _allow_descriptors(size)
        _fill_standard_descriptors()
        cpus = os.sched_getaffinity(0)
        usable = cores.usable_cores(cpus)
        self.segment = segment or Segment(size, usable)
        self.slots = range(size)
        self.running: dict[int, int] = {}  # Process ids, by slot.
        self.exits: dict[int, Ending] = {}
        self._ended: dict[int, int] = {}  # Likewise.
        self._label = label
        self._cpus: list[set[int]] = []
        if bind and 0 < size <= usable:
            topology = Topology(cpus)
            self._cpus = topology.divide(size)
            topology.record_places(self.segment, dict(enumerate(self._cpus)))
        self._environment = cores.thread_limits(usable, size or usable) | {"PYTHONUNBUFFERED": "1"}
        self._kill_pipes: dict[int, IO[bytes]] = {}
        self._forwarders: set[OutputForwarder] = set()
        self._selector = selectors.DefaultSelector()
        self._about_to_end: dict[int, float] = {}
        self._outlets: dict[tuple[int, int], Outlet] = {}
        self.screens = Screen("stdout", self._outlets), Screen("stderr", self._outlets)
        self._congested: list[Screen] = []
        self.input = Input()
        self._null = open(os.devnull, "r+b", 0)  # noqa: SIM115

    def start(
        self,
        slot: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        reads_input: bool = False,
        pass_fds: Sequence[int] = (),
        world: range | None = None,
        directory: str | None = None,
    ) -> None:
        if is_rank_command(command):
            environment = {**environment, debugger.INPUT_VARIABLE: str(self.input.fd)}
            pass_fds = (*pass_fds, self.input.fd)
        fd, slots = self.segment.fd, world or self.slots
        rank = self.segment.slot(slot).rank
        place = slot, slots.start, len(slots), rank - slots.start
        launch_info = LaunchInfo(os.getpid(), fd, os.fstat(fd).st_ino, *place)
        # A spawn passes on its parent's environment, and only a replacement's has the right count.
        counts = {k: v for k, v in environment.items() if k in RESTART_VARIABLES and not world}
        environment = {**environment, **torch_variables(launch_info), **counts}
        reader, writer = os.pipe()
        self._kill_pipes[slot] = open(writer, "wb")  # noqa: SIM115
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, reader)
            streams = [self.input.fd if reads_input else self._null.fileno()]
            for screen in self.screens:
                ours, theirs = os.pipe()
                undo.callback(os.close, theirs)
                streams.append(theirs)
                self._forward(slot, open(ours, "rb", 0), screen)  # noqa: SIM115
            if rank < len(self._cpus):
                undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, self._cpus[rank])  # Of this thread, to inherit.
            variables = (
                os.environ | self._environment | dict(environment) | {VARIABLE: str(launch_info)}
            )
            # Linux may share out CPU time by session, and in one session the ranks would together
            # count as a single other program. But `nice` and yielding work only within a session.
            leads_session = rank < len(self._cpus) and os.nice(0) <= 0
            self.running[slot] = start_process(
                command, variables, streams, (fd, reader, *pass_fds), directory, leads_session
            )
            _kill_on_close(reader, self.running[slot])

    def start_spawned(self, first_slot: int) -> None:
        """Starts the spawned world whose spawn spec is at that slot."""
        spawn_spec = self._spawn_spec_at(first_slot)
        world = range(first_slot, first_slot + len(spawn_spec["commands"]))
        _allow_descriptors(world.stop)
        for slot in world:
            with self.reporting_start(slot):
                self.start(
                    slot,
                    spawn_spec["commands"][slot - first_slot],
                    spawn_spec["environment"],
                    world=world,
                    directory=spawn_spec["directory"],
                )

    @contextlib.contextmanager
    def reporting_start(self, slot: int) -> Iterator[None]:
        """In a running job, a process that cannot be started is one that has failed."""
        try:
            with naming_limits(len(self.running) + 1, len(self.running)):
                yield
        except (OSError, ValueError) as error:
            self._record_exit(slot, {"cause": f"could not be started: {error}", "code": 1})

    def _start_what_ranks_spawned(self) -> None:
        known = self.running.keys() | self.exits.keys()
        for slot in range(len(self.slots), self.segment.slot_count):
            if slot not in known and self.segment.slot(slot).spawn_spec:  # noqa: SIM102
                if self._spawn_spec_at(slot)["parents"][0] in known:
                    self.start_spawned(slot)

    def _spawn_spec_at(self, slot: int) -> SpawnSpec:
        from rankmesh.engines.shm import notes

        spawn_spec: SpawnSpec = notes.read_note(self.segment, self.segment.slot(slot).spawn_spec)
        return spawn_spec

    def _record_exit(self, slot: int, ending: Ending) -> None:
        self.exits[slot] = ending
        if self.segment.slot(slot).cause:  # The rank has spoken for itself.
            return
        from rankmesh.engines.shm import notes

        if ending["code"]:
            notes.record_ending(self.segment, slot, SlotState.failed, ending)
        else:
            notes.record_ending(
                self.segment, slot, SlotState.finished, ending | {"cause": notes.FINISHED}
            )

    def say(self, text: str) -> None:
        self.screens[1].write(self, f"rankmesh: {printable(text.rstrip())}\n".encode())

    def _forward(self, slot: int, pipe: IO[bytes], screen: Screen) -> None:
        forwarder = OutputForwarder(
            pipe, screen, f"[{self.segment.slot(slot).rank}] " * self._label
        )

        def pump() -> None:
            if screen not in self._congested and not forwarder.pump():
                self.ignore(forwarder.pipe)
                forwarder.pipe.close()
                self._forwarders.remove(forwarder)
                self._about_to_end[slot] = 0.0005

        self._forwarders.add(forwarder)
        self.listen(forwarder.pipe, pump)

    def listen(self, source: Any, handle: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handle)

    def ignore(self, source: Any) -> None:
        self._selector.unregister(source)

    def pump(self, timeout: float = PAUSE) -> None:
        """Handles what has happened, waiting a moment if nothing has."""
        # A process closes its output just before it can be waited for.
        self._about_to_end = {
            slot: min(1.5 * pause, PAUSE)
            for slot, pause in self._about_to_end.items()
            if slot in self.running
        }
        timeout = min([timeout, *self._about_to_end.values()])
        # A reader that lags holds up the ranks that write, and never this process.
        self._congested = [
            each for each in self.screens if timeout and not each.wait_for_room(timeout)
        ]
        for key, _ in self._selector.select(timeout):
            key.data()
        if is_prompting := debugger.is_prompting(self.segment.fd):
            self.input.forward_typed()
        for forwarder in self._forwarders:
            forwarder.show_paused(is_prompting)
        for slot, pid in list(self.running.items()):
            # It stays a zombie for now, so that nothing else can take its process group's id.
            if status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._ended[slot] = self.running.pop(slot)
                self._record_exit(slot, _describe_exit(status))
        self._start_what_ranks_spawned()  # Last, since a rank may spawn and then exit at once.

    def send_signal(self, number: int, slots: Sequence[int] | None = None) -> None:
        pids = self.running | self._ended
        for slot in pids.keys() if slots is None else pids.keys() & slots:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pids[slot], number)

    def remove(self, slot: int) -> None:
        """Ends what a process that has exited left behind, while the job goes on."""
        self.send_signal(signal.SIGKILL, [slot])
        if kill_pipe := self._kill_pipes.pop(slot, None):
            kill_pipe.close()
        if pid := self._ended.pop(slot, 0):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def close(self) -> None:
        """Kills what is left, passes on the last output, and writes the trace. `drain` follows."""
        self.send_signal(signal.SIGKILL)
        for pid in (self.running | self._ended).values():
            with contextlib.suppress(ChildProcessError):  # The program may reap children itself.
                os.waitpid(pid, 0)
        self.running, self._ended = {}, {}
        for forwarder in self._forwarders:
            forwarder.pump()
            forwarder.flush()
            forwarder.pipe.close()
        self._forwarders.clear()
        for kill_pipe in self._kill_pipes.values():
            kill_pipe.close()
        self._selector.close()
        self.input.close()
        self._null.close()
        try:
            if any(self.segment.slot(slot).trace for slot in range(self.segment.slot_count)):
                from rankmesh.engines.shm.timeline import write_timeline

                write_timeline(self.segment, self.say)
        finally:
            del self.segment  # A traceback may keep this object, and must not keep the memory.

    def drain(self, output_timeout: Callable[[], float]) -> bool:
        """Waits for the output's readers, unless one stalls for `output_timeout()` seconds.

        False if that has lost output.
        """
        out, err = self.screens
        try:
            if not (is_whole := out.drain(output_timeout)):
                self.say("dropped the rest of the output, which nothing reads")
            return err.drain(output_timeout) and is_whole
        finally:
            for outlet in self._outlets.values():
                outlet.close()
            self._outlets.clear()
