"""A rank's side of `launch`: it runs the functions that it is sent, until it is told the last."""

import os
import pickle
import sys
from multiprocessing.connection import Connection

from rankmesh.runtime.pickling import dumps
from rankmesh.runtime.world import world

is_loading = False  # While a function is unpickled, which imports its module.


def serve(fd: int) -> None:
    global is_loading
    os.set_inheritable(fd, False)
    launcher, is_last = Connection(fd), False
    while not is_last:
        sys.path[:], sys.argv[:], directory, is_last = launcher.recv()
        os.chdir(directory)
        comm = world()
        is_loading = True
        function, args = pickle.loads(launcher.recv_bytes())
        is_loading = False
        launcher.send_bytes(_pickle_result(function(comm, *args)))


def _pickle_result(result: object) -> bytes:
    try:
        return dumps(result)
    except Exception as error:
        error.add_note("The function's result is pickled, to reach the caller of launch.")
        raise
