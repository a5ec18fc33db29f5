"""Starting more processes in a running job.

The parents' rank 0 adds slots and leaves a spawn spec at the first of them. The launcher looks for
those as it watches its ranks, and starts the processes. With no launcher, a `SpawnSupervisor` does.

The mpi4py adapter always imports this, so each function imports the heavy modules that it needs.
"""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from rankmesh._native import Kind
from rankmesh.bootstrap.commands import SpawnSpec, check_rank_count, rank_command
from rankmesh.bootstrap.spawned import intercomm_between
from rankmesh.bootstrap.world import world
from rankmesh.comm.communicator import Communicator
from rankmesh.comm.intercomm import Intercommunicator
from rankmesh.diagnostics.calls import Purpose
from rankmesh.engines.shm import notes
from rankmesh.engines.shm.engine import ShmEngine
from rankmesh.errors import UnsupportedError
from rankmesh.settings import as_environment

Program: TypeAlias = Callable[..., object] | Sequence[str | os.PathLike[str]]


def spawn(
    fn_or_argv: Program, n: int, *, args: Iterable[Any] = (), comm: Communicator | None = None
) -> Intercommunicator:
    """Collective over `comm`, or the world: starts `n` processes, and gives the way to them.

    A function is called there as `fn(world, *args)`. A list is a command, to which `args` are
    added. Rank 0's are the ones used. In the new processes, `parent()` gives the other end.
    """
    from rankmesh.bootstrap import worker

    comm = world() if comm is None else comm
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, not {comm!r}")
    with comm._refusing(Kind.all_gather, Purpose.spawn):
        worker.refuse_while_loading("spawn")
        check_can_spawn(comm)
        n = check_rank_count(n)
        command, function = _prepare(fn_or_argv, tuple(args)) if comm.rank == 0 else ([], b"")
    comm._insist(Purpose.spawn, f"n={n}")
    return start_processes(comm, [command] * n, os.getcwd(), function)


def check_can_spawn(comm: Communicator) -> None:
    if not isinstance(comm._engine, ShmEngine):
        raise UnsupportedError(
            f"spawn needs the shm engine, and {comm.name!r} is on {comm.engine}; "
            "with no engine named, split_by_host() gives a communicator that is on shm"
        )


def start_processes(
    comm: Communicator, commands: list[list[str]], directory: str, function: bytes = b""
) -> Intercommunicator:
    """The ranks agree on how many there are. The rest is rank 0's."""
    assert isinstance(comm._engine, ShmEngine)
    job, parents, identity = comm._engine.job, comm._engine.slots, comm._next_identity("spawn")
    n = len(commands)
    with comm._refusing(Kind.broadcast, Purpose.spawn):
        first = job.segment.add_slots(n) if comm.rank == 0 else None
    first = comm._objects(Kind.broadcast, first, purpose=Purpose.spawn)
    if comm.rank == 0:
        spawn_spec = SpawnSpec(
            parents=list(parents),
            identity=identity.hex(),
            commands=commands,
            directory=directory,
            environment=os.environ | as_environment(job.settings._asdict()),
            function=notes.write_note(job.segment, [sys.path, function.hex()]),
        )
        job.segment.slot(first).spawn_spec = notes.write_note(job.segment, spawn_spec)
        if not job.supervised:
            from rankmesh.launcher.spawn_supervisor import SpawnSupervisor

            SpawnSupervisor(job, first).start()
    return intercomm_between(
        job, parents, range(first, first + n), identity, f"{comm.name}/spawned"
    )


def _prepare(program: object, args: tuple[Any, ...]) -> tuple[list[str], bytes]:
    """The command, and the pickled function if there is one."""
    if callable(program):
        from rankmesh.bootstrap import pickling

        return rank_command("spawned", sys.argv[0]), pickling.dumps((program, args))
    if not isinstance(program, list | tuple) or not program:
        raise TypeError(
            "fn_or_argv must be a function, or a command as a list such as "
            f"[sys.executable, 'worker.py'], not {program!r}"
        )
    return checked_command([*program, *args]), b""


def checked_command(words: Sequence[object]) -> list[str]:
    import shutil

    command = [os.fsdecode(w) if isinstance(w, bytes | os.PathLike) else str(w) for w in words]
    if not shutil.which(command[0]):
        raise ValueError(
            f"{command[0]!r} is not a program that can be run; for a script, "
            "start the command with sys.executable"
        )
    return command
