"""A rank's side of `launch`: it runs the functions that it is sent, until it is told the last."""

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection

from rankmesh.bootstrap.pickling import dumps
from rankmesh.bootstrap.world import world
from rankmesh.errors import Error

_is_loading = False


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around the unpickling of a function, which imports its module."""
    global _is_loading
    _is_loading = True
    try:
        yield
    finally:
        _is_loading = False


def refuse_while_loading(call: str) -> None:
    if _is_loading:
        raise Error(
            f"a rank imported the module of its function, and that module called {call} again; "
            f"call {call} from the main script, or from a function"
        )


def serve(fd: int) -> None:
    os.set_inheritable(fd, False)
    launcher, is_last = Connection(fd), False
    while not is_last:
        sys.path[:], sys.argv[:], directory, is_last = launcher.recv()
        os.chdir(directory)
        payload = launcher.recv_bytes()  # First: a replacement's world may be long in coming.
        comm = world()
        with loading():
            function, args = pickle.loads(payload)
        del payload
        launcher.send_bytes(_pickle_result(function(comm, *args)))


def _pickle_result(result: object) -> bytes:
    try:
        return dumps(result)
    except Exception as error:
        error.add_note("The function's result is pickled, to reach the caller of launch.")
        raise
