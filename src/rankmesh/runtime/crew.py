"""Starting a world's processes, passing on their output, and making sure that they all end."""

import contextlib
import fcntl
import os
import resource
import selectors
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from rankmesh._native import SeatState, Segment
from rankmesh.engines.shm import notes, timeline
from rankmesh.runtime import cores
from rankmesh.runtime.output import PAUSE, Relay, Screen
from rankmesh.runtime.recipes import Recipe
from rankmesh.runtime.ticket import VARIABLE, Ticket
from rankmesh.runtime.torch_variables import torch_variables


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
    if soft < 256 + 4 * ranks:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + 4 * ranks, hard), hard))


def _describe_exit(status: os.waitid_result) -> notes.Ending:
    number = status.si_status
    if status.si_code == os.CLD_EXITED:
        cause = f"exited with code {number}" if number else notes.FINISHED
        return {"cause": cause, "code": number}
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return {"cause": f"was killed by {name}", "code": 128 + number}


class Crew:
    """Each rank leads a process group, which is how signals reach its children too."""

    def __init__(
        self, size: int, *, label: bool = False, bind: bool = True, segment: Segment | None = None
    ) -> None:
        """With a `segment`, it has no world of its own, and only enlists spawned ones."""
        _fill_standard_descriptors()
        cpus = os.sched_getaffinity(0)
        usable = cores.usable_cores(cpus)
        self.segment = segment or Segment(size, usable)
        self.seats = range(size)
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.exits: dict[int, notes.Ending] = {}
        self._ended: list[subprocess.Popen[bytes]] = []
        self._label = label
        self._cpus = cores.divide_cpus(cpus, size) if bind and 0 < size <= usable else []
        self._environment = cores.thread_limits(usable, size or usable) | {"PYTHONUNBUFFERED": "1"}
        self._tethers: list[IO[bytes]] = []
        self._relays: set[Relay] = set()
        self._selector = selectors.DefaultSelector()
        self._about_to_end: dict[int, float] = {}
        self.screens = Screen("stdout"), Screen("stderr")
        _allow_descriptors(size)

    def start(
        self,
        seat: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        stdin: int | None = subprocess.DEVNULL,
        pass_fds: Sequence[int] = (),
        world: range | None = None,
        directory: str | None = None,
    ) -> "subprocess.Popen[bytes]":
        fd, seats = self.segment.fd, world or self.seats
        ticket = Ticket(os.getpid(), fd, os.fstat(fd).st_ino, seat, seats.start, len(seats))
        environment = {**environment, **torch_variables(ticket)}
        reader, writer = os.pipe()
        self._tethers.append(open(writer, "wb"))  # noqa: SIM115
        own_cpus = os.sched_getaffinity(0)
        try:
            if seat < len(self._cpus):
                os.sched_setaffinity(0, self._cpus[seat])  # Of this thread, to inherit.
            process = self.running[seat] = subprocess.Popen(
                command,
                env=os.environ | self._environment | dict(environment) | {VARIABLE: str(ticket)},
                cwd=directory,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(fd, reader, *pass_fds),
                process_group=0,
            )
            _tether(reader, process.pid)
        finally:
            os.sched_setaffinity(0, own_cpus)
            os.close(reader)
        for pipe, stream in ((process.stdout, 0), (process.stderr, 1)):
            assert pipe
            self._relay(seat, Relay(pipe, self.screens[stream], f"[{seat}] " * self._label))
        return process

    def enlist(self, first_seat: int) -> None:
        """Starts the spawned world whose recipe is at that seat."""
        recipe: Recipe = notes.read_note(self.segment, self.segment.seat(first_seat).recipe)
        world = range(first_seat, first_seat + len(recipe["commands"]))
        _allow_descriptors(world.stop)
        for seat in world:
            try:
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
            if seat not in known and (offset := self.segment.seat(seat).recipe):  # noqa: SIM102
                if notes.read_note(self.segment, offset)["parents"][0] in known:
                    self.enlist(seat)

    def _record_exit(self, seat: int, ending: notes.Ending) -> None:
        self.exits[seat] = ending
        state = SeatState.failed if ending["code"] else SeatState.finished
        notes.record_ending(self.segment, seat, state, ending)

    def say(self, text: str) -> None:
        self.screens[1].write(self, f"rankmesh: {text.rstrip()}\n".encode(errors="replace"))

    def _relay(self, seat: int, relay: Relay) -> None:
        def pump() -> None:
            if not relay.pump():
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
        for key, _ in self._selector.select(min([timeout, *self._about_to_end.values()])):
            key.data()
        for relay in self._relays:
            relay.show_paused()
        for seat, process in list(self.running.items()):
            # It stays a zombie for now, so that nothing else can take its process group's id.
            if status := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._ended.append(self.running.pop(seat))
                self._record_exit(seat, _describe_exit(status))
        self._enlist_for_own_ranks()  # Last, since a rank may spawn and then exit at once.

    def send_signal(self, number: int) -> None:
        for process in (*self.running.values(), *self._ended):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def close(self) -> None:
        """Kills what is left, passes on the last output, and writes the trace."""
        self.send_signal(signal.SIGKILL)
        for process in (*self.running.values(), *self._ended):
            process.wait()
        self.running, self._ended = {}, []
        for relay in self._relays:
            relay.pump()
            relay.flush()
            relay.pipe.close()
        self._relays.clear()
        for tether in self._tethers:
            tether.close()
        self._selector.close()
        try:
            timeline.write_timeline(self.segment)
        finally:
            del self.segment  # A traceback may keep this object, and must not keep the memory.
