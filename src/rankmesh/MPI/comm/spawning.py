"""Spawn and Spawn_multiple, whose arguments count only on the root."""

import os
from collections.abc import Sequence
from typing import Any

from rankmesh._native import Kind
from rankmesh.bootstrap.commands import check_rank_count
from rankmesh.diagnostics.calls import Purpose
from rankmesh.launcher.spawn import check_can_spawn, checked_command, start_processes
from rankmesh.MPI import constants as c
from rankmesh.MPI.context import Context
from rankmesh.MPI.exceptions import MPIException
from rankmesh.MPI.info import Info


def _for_each(value: Any, count: int, argument: str) -> list[Any]:
    values = [value] * count if value is None or isinstance(value, int | Info) else list(value)
    if isinstance(value, str) or len(values) != count:
        raise ValueError(f"{argument} needs an item for each of {count} commands, and is {value!r}")
    return values


def _command(program: Any, args: Sequence[Any] | None, info: Info | None) -> list[str]:
    if isinstance(args, str):
        raise ValueError(f"args must be a sequence of arguments, not the string {args!r}")
    if info and (path := info.get("path")):
        import shutil

        program = os.path.abspath(found) if (found := shutil.which(program, path=path)) else program
    try:
        return checked_command([program, *(args or ())])
    except ValueError as error:
        raise MPIException(c.ERR_SPAWN, str(error)) from None


def _read_order(programs: Any, args: Any, maxprocs: Any, info: Any) -> tuple[Any, list[int], str]:
    if isinstance(programs, str | bytes | os.PathLike):
        raise ValueError(f"command must be a sequence of programs, not {programs!r}")
    n = len(programs)
    infos = _for_each(info, n, "info")
    commands = list(map(_command, programs, _for_each(args, n, "args"), infos))
    counts = [check_rank_count(1 if x is None else x) for x in _for_each(maxprocs, n, "maxprocs")]
    check_rank_count(sum(counts))
    directories = {each.get("wdir") if each else None for each in infos}
    if len(directories) > 1:
        raise NotImplementedError("rankmesh.MPI starts all of a spawn's commands in one 'wdir'")
    return commands, counts, os.path.abspath(directories.pop() or ".")


def spawn(
    context: Context, programs: Any, args: Any, maxprocs: Any, info: Any, root: int
) -> tuple[Context, list[int]]:
    """Also gives how many processes run each program."""
    core = context.core
    with core._refusing(Kind.broadcast, Purpose.spawn):
        check_can_spawn(core)
        is_root, _ = context.role(root)
        order = _read_order(programs, args, maxprocs, info) if is_root else None
    commands, counts, directory = core._objects(Kind.broadcast, order, root, purpose=Purpose.spawn)
    each = [command for command, count in zip(commands, counts, strict=True) for _ in range(count)]
    return Context(start_processes(core, each, directory)), counts
