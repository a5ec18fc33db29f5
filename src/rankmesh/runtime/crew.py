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

from rankmesh._native import SeatState, Segment
from rankmesh.diagnostics import limits
from rankmesh.diagnostics.wording import printable
from rankmesh.runtime import cores, debugger
from rankmesh.runtime.input import Input
from rankmesh.runtime.output import PAUSE, Relay, Screen
from rankmesh.runtime.processes import start_process
from rankmesh.runtime.recipes import Recipe, is_rank_command
from rankmesh.runtime.ticket import VARIABLE, Ticket
from rankmesh.runtime.torch_variables import torch_variables

TYPE_CHECKING = False  # Importing it from typing would delay every job.
if TYPE_CHECKING:
    from typing import IO, Any

    from rankmesh.engines.shm.notes import Ending
    from rankmesh.runtime.outlet import Outlet


def _tether(reader: int, group: int) -> None:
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


class Crew:
    """Each rank leads a process group, which is how signals reach its children too."""

    def __init__(
        self, size: int, *, label: bool = False, bind: bool = True, segment: Segment | None = None
    ) -> None:
        """With a `segment`, it has no world of its own, and only enlists spawned ones."""
        _allow_descriptors(size)
        _fill_standard_descriptors()
        cpus = os.sched_getaffinity(0)
        usable = cores.usable_cores(cpus)
        self.segment = segment or Segment(size, usable)
        self.seats = range(size)
        self.running: dict[int, int] = {}  # Process ids, by seat.
        self.exits: dict[int, Ending] = {}
        self._ended: list[int] = []
        self._label = label
        self._cpus = cores.divide_cpus(cpus, size) if bind and 0 < size <= usable else []
        self._environment = cores.thread_limits(usable, size or usable) | {"PYTHONUNBUFFERED": "1"}
        self._tethers: list[IO[bytes]] = []
        self._relays: set[Relay] = set()
        self._selector = selectors.DefaultSelector()
        self._about_to_end: dict[int, float] = {}
        self._outlets: dict[tuple[int, int], Outlet] = {}
        self.screens = Screen("stdout", self._outlets), Screen("stderr", self._outlets)
        self._congested: list[Screen] = []
        self.input = Input()
        self._null = open(os.devnull, "r+b", 0)  # noqa: SIM115

    def start(
        self,
        seat: int,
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
        fd, seats = self.segment.fd, world or self.seats
        ticket = Ticket(os.getpid(), fd, os.fstat(fd).st_ino, seat, seats.start, len(seats))
        environment = {**environment, **torch_variables(ticket)}
        reader, writer = os.pipe()
        self._tethers.append(open(writer, "wb"))  # noqa: SIM115
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, reader)
            streams = [self.input.fd if reads_input else self._null.fileno()]
            for screen in self.screens:
                ours, theirs = os.pipe()
                undo.callback(os.close, theirs)
                streams.append(theirs)
                self._relay(seat, open(ours, "rb", 0), screen)  # noqa: SIM115
            if seat < len(self._cpus):
                undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                os.sched_setaffinity(0, self._cpus[seat])  # Of this thread, to inherit.
            variables = os.environ | self._environment | dict(environment) | {VARIABLE: str(ticket)}
            self.running[seat] = start_process(
                command, variables, streams, (fd, reader, *pass_fds), directory
            )
            _tether(reader, self.running[seat])

    def enlist(self, first_seat: int) -> None:
        """Starts the spawned world whose recipe is at that seat."""
        recipe = self._recipe_at(first_seat)
        world = range(first_seat, first_seat + len(recipe["commands"]))
        _allow_descriptors(world.stop)
        for seat in world:
            try:
                with naming_limits(world.stop, seat):
                    self.start(
                        seat,
                        recipe["commands"][seat - first_seat],
                        recipe["environment"],
                        world=world,
                        directory=recipe["directory"],
                    )
            except (OSError, ValueError) as error:
                self._record_exit(seat, {"cause": f"could not be started: {error}", "code": 1})

    def _enlist_for_own_ranks(self) -> None:
        known = self.running.keys() | self.exits.keys()
        for seat in range(len(self.seats), self.segment.seat_count):
            if seat not in known and self.segment.seat(seat).recipe:  # noqa: SIM102
                if self._recipe_at(seat)["parents"][0] in known:
                    self.enlist(seat)

    def _recipe_at(self, seat: int) -> Recipe:
        from rankmesh.engines.shm import notes

        recipe: Recipe = notes.read_note(self.segment, self.segment.seat(seat).recipe)
        return recipe

    def _record_exit(self, seat: int, ending: Ending) -> None:
        self.exits[seat] = ending
        if self.segment.seat(seat).cause:  # The rank has spoken for itself.
            return
        from rankmesh.engines.shm import notes

        if ending["code"]:
            notes.record_ending(self.segment, seat, SeatState.failed, ending)
        else:
            notes.record_ending(
                self.segment, seat, SeatState.finished, ending | {"cause": notes.FINISHED}
            )

    def say(self, text: str) -> None:
        self.screens[1].write(self, f"rankmesh: {printable(text.rstrip())}\n".encode())

    def _relay(self, seat: int, pipe: IO[bytes], screen: Screen) -> None:
        relay = Relay(pipe, screen, f"[{seat}] " * self._label)

        def pump() -> None:
            if screen not in self._congested and not relay.pump():
                self.ignore(relay.pipe)
                relay.pipe.close()
                self._relays.remove(relay)
                self._about_to_end[seat] = 0.0005

        self._relays.add(relay)
        self.listen(relay.pipe, pump)

    def listen(self, source: Any, handle: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handle)

    def ignore(self, source: Any) -> None:
        self._selector.unregister(source)

    def pump(self, timeout: float = PAUSE) -> None:
        """Handles what has happened, waiting a moment if nothing has."""
        # A process closes its output just before it can be waited for.
        self._about_to_end = {
            seat: min(1.5 * pause, PAUSE)
            for seat, pause in self._about_to_end.items()
            if seat in self.running
        }
        timeout = min([timeout, *self._about_to_end.values()])
        # A reader that lags holds up the ranks that write, and never this process.
        self._congested = [
            each for each in self.screens if timeout and not each.wait_for_room(timeout)
        ]
        for key, _ in self._selector.select(timeout):
            key.data()
        if is_prompting := debugger.is_prompting(self.segment.fd):
            self.input.relay_typed()
        for relay in self._relays:
            relay.show_paused(is_prompting)
        for seat, pid in list(self.running.items()):
            # It stays a zombie for now, so that nothing else can take its process group's id.
            if status := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._ended.append(self.running.pop(seat))
                self._record_exit(seat, _describe_exit(status))
        self._enlist_for_own_ranks()  # Last, since a rank may spawn and then exit at once.

    def send_signal(self, number: int) -> None:
        for pid in (*self.running.values(), *self._ended):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)

    def close(self) -> None:
        """Kills what is left, passes on the last output, and writes the trace. `drain` follows."""
        self.send_signal(signal.SIGKILL)
        for pid in (*self.running.values(), *self._ended):
            with contextlib.suppress(ChildProcessError):  # The program may reap children itself.
                os.waitpid(pid, 0)
        self.running, self._ended = {}, []
        for relay in self._relays:
            relay.pump()
            relay.flush()
            relay.pipe.close()
        self._relays.clear()
        for tether in self._tethers:
            tether.close()
        self._selector.close()
        self.input.close()
        self._null.close()
        try:
            if any(self.segment.seat(seat).trace for seat in range(self.segment.seat_count)):
                from rankmesh.engines.shm.timeline import write_timeline

                write_timeline(self.segment, self.say)
        finally:
            del self.segment  # A traceback may keep this object, and must not keep the memory.

    def drain(self, patience: Callable[[], float]) -> bool:
        """Waits for the output's readers, and gives up on one that stalls for `patience()` seconds.

        False if that has lost output.
        """
        out, err = self.screens
        try:
            if not (is_whole := out.drain(patience)):
                self.say("dropped the rest of the output, which nothing reads")
            return err.drain(patience) and is_whole
        finally:
            for outlet in self._outlets.values():
                outlet.close()
            self._outlets.clear()
