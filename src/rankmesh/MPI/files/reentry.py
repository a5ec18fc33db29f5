"""Keeps a signal's handler out of a file that its thread is in the middle of using.

Neither the file's locks nor a mutex can: the thread holds them already.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

if TYPE_CHECKING:
    from rankmesh.MPI.files.state import OpenFile

P = ParamSpec("P")
T = TypeVar("T")


def guarded(
    function: Callable[Concatenate[OpenFile, P], T],
) -> Callable[Concatenate[OpenFile, P], T]:
    """While it runs, `OpenFile.check_caller` refuses this thread. Such functions do not nest."""

    @functools.wraps(function)
    def run(file: OpenFile, /, *args: P.args, **kwargs: P.kwargs) -> T:
        thread = get_ident()
        try:
            file.busy_threads.add(thread)
            return function(file, *args, **kwargs)
        finally:
            file.busy_threads.discard(thread)

    return run
